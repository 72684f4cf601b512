package ca

import (
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// runSPIFFE runs the example of the Workload API at each site, and returns once its calls are answered.
func runSPIFFE(t *testing.T, id string, sites ...site) (demos []demo) {
	t.Helper()
	example, err := os.ReadFile("../../example/spiffe.nomad.hcl")
	testkit.Must(t, err)
	spec := sites[0].Parse(t, string(example), "program="+sites[0].Build(t, "example/spiffe"), "every=100ms")
	for _, s := range sites {
		spec.ID, spec.Datacenters = new("spiffe-"+id+"-"+s.name), []string{s.name}
		job := s.Submit(t, spec)
		demos = append(demos, demo{s, &program{Task: job.Task(t, "server")}, &program{Task: job.Task(t, "client")}})
	}
	for _, d := range demos {
		d.caller.WaitLog(t, "reply from", 1)
	}
	return demos
}

// wantNoLostCall waits until both programs use their present certificates, from the active
// root. Nothing may have failed or restarted since the first answer.
func wantNoLostCall(t *testing.T, demos []demo) {
	t.Helper()
	root := activeRoot(t, demos[0].Cluster)
	isCurrent := func(p *program) bool {
		return slices.ContainsFunc(p.chain(t), func(cert *x509.Certificate) bool { return cert.CheckSignatureFrom(root) == nil })
	}
	for _, d := range demos {
		cluster.Eventually(t, d.name+": a call with the present certificates", func() error {
			if !isCurrent(d.server) || !isCurrent(d.caller) {
				return errors.New("a task has yet to renew")
			}
			want := fmt.Sprintf("reply from serial %x: hello, caller with serial %x\n", d.server.Certificate(t).Leaf.SerialNumber, d.caller.Certificate(t).Leaf.SerialNumber)
			if !strings.HasSuffix(d.caller.Stdout(), want) {
				return errors.New("the last line is not " + want)
			}
			return nil
		})
		_, sinceFirst, _ := strings.Cut(d.caller.Stdout(), "reply from")
		if _, failure, failed := strings.Cut(sinceFirst, "failed"); failed || strings.Count(sinceFirst+d.server.Stdout(), "I am") != 1 {
			t.Errorf("%s: a call failed, or a program restarted: %.300s", d.name, failure)
		}
	}
}

// renewAndRestart leaves the programs to connect to a new plugin.
func renewAndRestart(t *testing.T, demos []demo) {
	for _, d := range demos {
		for i := 0; i < 3 && d.issuer == "servers"; i++ {
			before := d.server.Certificate(t)
			d.renew(t, d.server.Task)
			d.server.WaitNewCertificate(t, before)
			wantNoLostCall(t, []demo{d})
		}
		d.client.Restart(t)
	}
}
