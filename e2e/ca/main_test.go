// Package ca shows on real agents that the driver works with other CAs than a
// self-signed built-in one: Vault, a secondary datacenter's, and a company's.
package ca

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestMain(m *testing.M) { cluster.Main(m) }

// site is a Nomad client with one issuer, beside one Consul agent. It is alone
// in a Nomad datacenter of its name.
type site struct {
	*cluster.Cluster
	name, issuer string
	client       *cluster.NomadAgent
}

func addSite(t *testing.T, c *cluster.Cluster, consul *cluster.ConsulAgent, datacenter, issuer string) site {
	t.Helper()
	s := site{Cluster: c, name: datacenter + "-" + issuer, issuer: issuer}
	s.client = c.AddNomad(t, cluster.NomadConfig{
		Consul: consul,
		HCL:    fmt.Sprintf("datacenter = %q", s.name),
		Plugin: fmt.Sprintf("issuer = %q\nrotation_window = \"500ms\"", issuer),
	})
	return s
}

// supply runs a task that only holds a service's files.
func (s site) supply(t *testing.T, service, config string) *cluster.Task {
	t.Helper()
	return s.Run(t, fmt.Sprintf(`
job "%s-%s" {
  datacenters = [%[1]q]
  group "files" {
    restart { attempts = 0 }
    reschedule {
      attempts  = 0
      unlimited = false
    }
    task "files" {
      driver = "leaf"
      config {
        service = %[2]q
        %s
      }
    }
  }
}`, s.name, service, config)).Task(t, "files")
}

// renew renews every task of an allocation.
func (s site) renew(t *testing.T, task *cluster.Task) {
	t.Helper()
	if out, err := s.client.Command(t, s.PluginBinary(t), "renew", "-state-dir", s.client.StateDir, task.AllocID).CombinedOutput(); err != nil {
		t.Fatalf("renew: %v\n%s", err, out)
	}
}

// demo is one run of the example job.
type demo struct {
	site
	server, caller *program
}

// program is a task of the example, and each bundle that it should have loaded.
type program struct {
	*cluster.Task
	sets []tls.Certificate
	// oldBundle is its ca.pem from before the latest change of root.
	oldBundle, bundle string
}

// runDemos runs the example job at each site, with key stores for Java added.
func runDemos(t *testing.T, id string, sites ...site) (demos []demo) {
	t.Helper()
	example, err := os.ReadFile("../../example/mtls.nomad.hcl")
	testkit.Must(t, err)
	hcl := strings.ReplaceAll(string(example), "config {", "config {\npkcs12 { password = \"changeit\" }")
	spec := sites[0].Parse(t, hcl, "program="+sites[0].Build(t, "example/mtls"))
	var jobs []*cluster.Job
	for _, s := range sites {
		spec.ID, spec.Datacenters = new(id+"-"+s.name), []string{s.name}
		jobs = append(jobs, s.Submit(t, spec))
	}
	for i, job := range jobs {
		d := demo{sites[i], &program{Task: job.Task(t, "server")}, &program{Task: job.Task(t, "client")}}
		for _, p := range d.programs() {
			p.WaitRunning(t)
			p.sets, p.bundle = []tls.Certificate{p.Certificate(t)}, p.ReadFile(t, "secrets/tls/ca.pem")
		}
		demos = append(demos, d)
	}
	return demos
}

func (d demo) programs() []*program { return []*program{d.server, d.caller} }

func (p *program) current() tls.Certificate { return p.sets[len(p.sets)-1] }

func serial(pair tls.Certificate) string { return fmt.Sprintf("%x", pair.Leaf.SerialNumber) }

// followRoot waits for leaves under the active root. An agent may first offer a
// newer leaf under the last one, which is written but must cost no reload.
func followRoot(t *testing.T, demos []demo) {
	t.Helper()
	root := activeRoot(t, demos[0].Cluster)
	signedByRoot := func(cert *x509.Certificate) bool { return cert.CheckSignatureFrom(root) == nil }
	for _, d := range demos {
		for _, p := range d.programs() {
			cluster.Eventually(t, d.name+": "+p.Name+" to have a leaf under the active root", func() error {
				if chain := p.chain(t); !slices.ContainsFunc(chain, signedByRoot) {
					return fmt.Errorf("its issuer is %s", chain[0].Issuer)
				}
				return nil
			})
			p.sets = append(p.sets, p.Certificate(t))
			p.oldBundle, p.bundle = p.bundle, p.ReadFile(t, "secrets/tls/ca.pem")
		}
	}
}

var loadLine = regexp.MustCompile(`loaded \S+ \(serial (\w+)\)`)

// wantOneLoadOfEachBundle also waits for a call that is answered with the last one.
func wantOneLoadOfEachBundle(t *testing.T, demos []demo) {
	t.Helper()
	for _, d := range demos {
		for _, p := range d.programs() {
			p.WaitLog(t, "loaded", len(p.sets))
		}
		d.caller.WaitLog(t, "(serial "+serial(d.server.current())+")", 1)
		for _, p := range d.programs() {
			var got, want []string
			for _, match := range loadLine.FindAllStringSubmatch(p.Stdout(), -1) {
				got = append(got, match[1])
			}
			for _, set := range p.sets {
				want = append(want, serial(set))
			}
			if !slices.Equal(got, want) {
				t.Errorf("%s: %s loaded the serials %v, want %v", d.name, p.Name, got, want)
			}
			if state := p.WaitRunning(t); state.Restarts > 0 {
				t.Errorf("%s: %s is %s after %d restarts", d.name, p.Name, state.State, state.Restarts)
			}
			if events := p.Events(t, "is failing"); len(events) > 0 {
				t.Errorf("%s: %s has the event %q", d.name, p.Name, events[0].DisplayMessage)
			}
		}
	}
}
