// Package manual holds the README and the reference pages against real agents.
// Where a page shows a block of HCL, the tests run that block.
package manual

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestMain(m *testing.M) { cluster.Main(m) }

// shared has no ACLs. Its first client has the plugin's defaults, and its second
// the servers issuer and all that jobs may be allowed.
var shared = cluster.Shared{Setup: func(t cluster.TB, c *cluster.Cluster) {
	c.AddNomad(t, cluster.NomadConfig{Plugin: fmt.Sprintf(`
		issuer          = "servers"
		allow_low_ports = %t
		unveil_by_task  = true`, os.Geteuid() == 0)}).WaitReady(t)
}}

func share(t *testing.T) *cluster.Cluster {
	t.Helper()
	t.Parallel()
	return shared.Get(t)
}

func defaultNode(c *cluster.Cluster) node { return node{c, c.Clients[0]} }
func serversNode(c *cluster.Cluster) node { return node{c, c.Clients[1]} }

func readPage(t *testing.T, page string) string {
	t.Helper()
	text, err := os.ReadFile("../../" + page)
	testkit.Must(t, err)
	return string(text)
}

var fence = regexp.MustCompile("(?ms)^```\\w*\n(.*?)^```$")

// codeBlock returns the one fenced block of a page that holds all of the phrases.
func codeBlock(t *testing.T, page string, phrases ...string) string {
	t.Helper()
	var found []string
	for _, block := range fence.FindAllStringSubmatch(readPage(t, page), -1) {
		if missing(block[1], phrases...) == nil {
			found = append(found, block[1])
		}
	}
	if len(found) != 1 {
		t.Fatalf("%s has %d blocks with %q, want 1", page, len(found), phrases)
	}
	return found[0]
}

// replace puts a path or a port of the test's own into text from a page.
func replace(t *testing.T, text, old, with string) string {
	t.Helper()
	testkit.Must(t, missing(text, old))
	return strings.ReplaceAll(text, old, with)
}

// missing returns an error for the first of the phrases that text lacks.
func missing(text string, phrases ...string) error {
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			return fmt.Errorf("%q is missing from:\n%s", phrase, text)
		}
	}
	return nil
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %#v, want %#v", what, got, want)
	}
}
