package protocol

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"net/http/httptest"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol/protocoltest"
)

func TestMain(m *testing.M) { cluster.Main(m) }

// The tests of open, which has no ACLs, take turns: proxy-defaults is global.
var (
	openFront *front
	open      = cluster.Shared{
		Config: cluster.Config{NoNomad: true},
		Setup: func(t cluster.TB, c *cluster.Cluster) {
			openFront = newFront(t, c, c.ConsulAgent)
			c.AddNomad(t, cluster.NomadConfig{Server: true, Consul: openFront.agent()})
		},
	}
)

// A front is the address at which commands and Nomad meet Consul: a gate for
// faults, then the stand-in, then the real agent.
type front struct {
	protocoltest.Gate
	cluster *cluster.Cluster
	standIn *standIn
	server  *httptest.Server
	// api bypasses the gate.
	api *consul.Client
}

// newFront serves until the process ends, as a shared cluster does.
func newFront(t cluster.TB, c *cluster.Cluster, agent *cluster.ConsulAgent) *front {
	t.Helper()
	f := &front{cluster: c, standIn: newStandIn(agent, cluster.VersionOf(t, cluster.ConsulBinary(t)))}
	f.Next = f.standIn
	f.server = httptest.NewServer(f)
	var err error
	if f.api, err = consul.NewClient(&consul.Config{Address: httptest.NewServer(f.standIn).URL, Token: c.ConsulToken}); err != nil {
		t.Fatalf("%v", err)
	}
	return f
}

func (f *front) agent() *cluster.ConsulAgent {
	agent := *f.cluster.ConsulAgent
	agent.HTTPAddr = f.server.Listener.Addr().String()
	return &agent
}

// emptyMesh returns the open cluster with no config entries.
func emptyMesh(t *testing.T) *front {
	t.Helper()
	open.Get(t)
	openFront.Intercept(nil)
	openFront.wipe(t)
	return openFront
}

func (f *front) tryPut(entry string) error {
	_, err := f.api.Raw().Write("/v1/config", json.RawMessage(entry), nil, nil)
	return err
}

func (f *front) put(t testing.TB, entries ...string) {
	t.Helper()
	for _, entry := range entries {
		if err := f.tryPut(entry); err != nil {
			t.Fatalf("write %s: %v", entry, err)
		}
	}
}

func (f *front) remove(key string) error {
	_, err := f.api.Raw().Delete("/v1/config/"+key, nil)
	return err
}

// entries holds the fields of each config entry by "kind/name".
type entries map[string]map[string]json.RawMessage

func (f *front) entries(t testing.TB) entries {
	t.Helper()
	all := entries{}
	for _, kind := range []string{
		consul.IngressGateway, consul.ServiceIntentions, consul.ServiceRouter, consul.ServiceSplitter,
		consul.ServiceResolver, consul.ServiceDefaults, consul.ProxyDefaults,
	} {
		var list []map[string]json.RawMessage
		if _, err := f.api.Raw().Query("/v1/config/"+kind, &list, nil); err != nil {
			t.Fatal(err)
		}
		for _, fields := range list {
			all[kind+"/"+strings.Trim(string(fields["Name"]), `"`)] = fields
		}
	}
	return all
}

// content leaves out the indexes, which a restore cannot give back.
func (e entries) content() map[string]string {
	content := map[string]string{}
	for key, fields := range e {
		content[key] = protocoltest.Canonical(fields)
	}
	return content
}

func (f *front) wantContent(t testing.TB, when string, want entries) {
	t.Helper()
	if diff := cmp.Diff(want.content(), f.entries(t).content()); diff != "" {
		t.Fatalf("entries %s (-want +got):\n%s", when, diff)
	}
}

func (f *front) wantUntouched(t testing.TB, when string, want entries) {
	t.Helper()
	if diff := cmp.Diff(want, f.entries(t)); diff != "" {
		t.Fatalf("entries %s (-want +got):\n%s", when, diff)
	}
}

// wipe deletes every entry. Defaults can outlast the entries that need them.
func (f *front) wipe(t testing.TB) {
	t.Helper()
	var keys []string
	for key := range f.entries(t) {
		keys = append(keys, key)
	}
	order := []string{"ingress", "service-i", "service-ro", "service-s", "service-re", "service-d", "proxy"}
	rank := func(key string) int {
		return slices.IndexFunc(order, func(prefix string) bool { return strings.HasPrefix(key, prefix) })
	}
	slices.SortFunc(keys, func(a, b string) int { return rank(a) - rank(b) })
	for len(keys) > 0 {
		// Start again after each success, so that no defaults go before their users.
		i := slices.IndexFunc(keys, func(key string) bool { return f.remove(key) == nil })
		if i < 0 {
			t.Fatalf("Consul lets none of %v go", keys)
		}
		keys = slices.Delete(keys, i, i+1)
	}
}

func (f *front) wantProtocol(t testing.TB, want string, services ...string) {
	t.Helper()
	for _, service := range services {
		if got, err := f.standIn.protocolOf(service); got != want {
			t.Errorf("Consul compiles %q as %q (%v), want %s", service, got, err, want)
		}
	}
}

// An operator runs the real binary in a directory of their own.
type operator struct {
	t        *testing.T
	dir, bin string
	env      []string
}

func (f *front) operator(t *testing.T, env ...string) operator {
	t.Helper()
	return operator{t, t.TempDir(), f.cluster.PluginBinary(t), slices.Concat(f.cluster.Env(), []string{"CONSUL_HTTP_ADDR=" + f.server.URL}, env)}
}

func (o operator) command(line string) (*exec.Cmd, *bytes.Buffer) {
	ctx, cancel := context.WithTimeout(o.t.Context(), cluster.Scale(time.Minute))
	o.t.Cleanup(cancel)
	var output bytes.Buffer
	cmd := exec.CommandContext(ctx, o.bin, strings.Fields("protocol "+line)...)
	cmd.Dir, cmd.Env, cmd.Stdout, cmd.Stderr = o.dir, o.env, &output, &output
	return cmd, &output
}

// run demands an exit status and some parts of the output, which it returns.
func (o operator) run(status int, line string, want ...string) string {
	o.t.Helper()
	cmd, output := o.command(line)
	if err := cmd.Run(); err != nil && !errors.As(err, new(*exec.ExitError)) {
		o.t.Fatal(err)
	}
	o.t.Logf("$ protocol %s\n%s", line, output)
	if got := cmd.ProcessState.ExitCode(); got != status {
		o.t.Fatalf("exit status %d, want %d", got, status)
	}
	for _, part := range want {
		if !strings.Contains(output.String(), part) {
			o.t.Errorf("the output lacks %q", part)
		}
	}
	return output.String()
}

func wantError(t testing.TB, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("error %v, want one with %q", err, part)
		}
	}
}
