package main

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const module = "github.com/nomad-driver-leaf/nomad-driver-leaf/"

// layers lists the product's packages from the top down. A package may import only
// those on later lines. An entry that ends in "/" stands for all that is beneath it.
var layers = [][]string{
	{"cmd/"},
	{"plugin", "cli"},
	{"driver", "plugin/proto", "cli/doctor", "cli/meshprotocol", "cli/validate"},
	{"node", "policy", "cli/meshprotocol/plan"},
	{"mesh/feed", "control", "node/leftover"},
	{"probe"},
	{"mesh/watch", "rotate", "metrics", "issuer/", "deliver/sibling", "nomad/rejoin"},
	{"state", "consul", "deliver/certdir", "deliver/workloadapi"},
	{"issuer", "deliver", "consul/consulapi", "nomad/nomadapi"},
	{"discover"},
	{"config", "shim", "shim/supervisor", "mesh/proxy"},
	{"shim/protocol", "mesh", "mesh/forward"},
	{"shim/proc", "shim/sandbox"},
	{"shim/volume", "shim/rlimit", "handover", "mesh/address", "mesh/httprule"},
	{"identity", "handshake", "endpoint", "taskfs", "nomad", "shim/cgroup", "discover/serverrpc"},
	{"util/"},
}

// forbidden says what a package may not depend on, however indirectly.
var forbidden = map[string][]string{
	// The shim runs beside a task, so it must hold no code that reaches an agent or handles a key.
	"shim":  {"net/http", "google.golang.org/", "github.com/hashicorp/", "config", "identity", "shim/supervisor"},
	"shim/": {"net/http", "google.golang.org/", "github.com/hashicorp/", "config", "identity", "shim"},
	// Every shim would initialise it.
	"cmd/": {"github.com/prometheus/"},
	// The proxy reads from the network, so it must hold no code that reaches an agent.
	"mesh/proxy": {"google.golang.org/", "github.com/hashicorp/", "config", "consul", "consul/", "nomad/", "endpoint", "state"},
	// These know the issuer only by its interface.
	"rotate": {"consul", "issuer/"},
	"policy": {"consul", "issuer/"},
	// These decide from values alone.
	"mesh":                  {"net/http", "os/exec"},
	"mesh/httprule":         {"net/http", "os/exec"},
	"identity":              {"net/http", "os/exec"},
	"cli/meshprotocol/plan": {"net/http", "os/exec"},
}

// onlyImporters says who may import a package directly.
var onlyImporters = map[string][]string{
	"issuer/":          {"node"},
	"consul":           {"issuer/", "mesh/watch"},
	"mesh/proxy":       {"cmd/"},
	"mesh/forward":     {"mesh/proxy"},
	"plugin/proto":     {"plugin"},
	"shim/supervisor":  {"cmd/"},
	"cli/meshprotocol": {"cli"},
}

func matches(name string, patterns ...string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool {
		return name == pattern || strings.HasSuffix(pattern, "/") && strings.HasPrefix(name, pattern)
	})
}

func layerOf(name string) int {
	return slices.IndexFunc(layers, func(layer []string) bool { return matches(name, layer...) })
}

func shortName(path string) string {
	if name, ours := strings.CutPrefix(path, module); ours {
		return strings.TrimPrefix(name, "internal/")
	}
	return path
}

type goPackage struct {
	ImportPath    string
	Imports, Deps []string
}

// productPackages lists those of our packages that are in the binary.
func productPackages(t *testing.T) (packages []goPackage) {
	out, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "-json=ImportPath,Imports,Deps", ".").Output()
	testkit.Must(t, err)
	for decoder := json.NewDecoder(bytes.NewReader(out)); decoder.More(); {
		var p goPackage
		if testkit.Must(t, decoder.Decode(&p)); strings.HasPrefix(p.ImportPath, module) {
			packages = append(packages, p)
		}
	}
	if len(packages) < len(layers) {
		t.Fatalf("go list found only %d packages", len(packages))
	}
	return packages
}

func TestImportsFollowTheRules(t *testing.T) {
	for _, p := range productPackages(t) {
		name := shortName(p.ImportPath)
		if layerOf(name) < 0 || strings.HasSuffix(name, "test") || name == "util/testkit" {
			t.Errorf("%s is in the binary, but is in no layer or is only for tests", name)
		}
		for _, path := range p.Imports {
			imported := shortName(path)
			if imported != path && layerOf(imported) <= layerOf(name) && !matches(imported, "util/") {
				t.Errorf("%s imports %s, which is not in a lower layer", name, imported)
			}
			for pattern, allowed := range onlyImporters {
				if matches(imported, pattern) && !matches(name, allowed...) {
					t.Errorf("%s imports %s, which only %q may", name, imported, allowed)
				}
			}
		}
		for pattern, banned := range forbidden {
			for _, path := range p.Deps {
				if matches(name, pattern) && matches(shortName(path), banned...) {
					t.Errorf("%s depends on %s", name, shortName(path))
				}
			}
		}
	}
}

func TestArchitecturePageNamesEveryPackage(t *testing.T) {
	page, err := os.ReadFile("../../docs/architecture.md")
	testkit.Must(t, err)
	for _, p := range productPackages(t) {
		if name := shortName(p.ImportPath); !strings.Contains(string(page), "`"+name+"`") {
			t.Errorf("docs/architecture.md does not name %s", name)
		}
	}
}
