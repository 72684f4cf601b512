package examples_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/mesh"
)

func testNginx(t *testing.T, s stage) {
	const greeting = "200 hello from nginx"
	mesh.PutVariable(t, s.Cluster, "nginx", "token", mesh.Token)
	mesh.PutVariable(t, s.Cluster, "impostor", "token", mesh.Token)
	job := s.run(t, "nginx")
	impostor := s.Run(t, strings.NewReplacer(
		`job "nginx"`, `job "impostor"`, "jobs/nginx", "jobs/impostor", `= "api"`, `= "not-api"`).Replace(s.source(t, "nginx")))

	client, fooled := job.Task(t, "client"), impostor.Task(t, "client")
	throughClient := plainHTTP(client.Addr(t, "egress"))
	mesh.WaitFor(t, greeting, throughClient)
	impostor.Task(t, "server").WaitRunning(t)
	mesh.WaitFor(t, "does not match", func() (mesh.Reply, error) {
		reply, err := plainHTTP(fooled.Addr(t, "egress"))()
		if strings.HasPrefix(reply.Text, "200") {
			err = cluster.GiveUp(fmt.Errorf("the client accepted another service: %s", reply.Text))
		}
		return mesh.Reply{Text: fooled.Stderr()}, err
	})

	server := mesh.Nginx{Task: job.Task(t, "server"), Service: "api", Greeting: greeting, Caller: s.caller, Stranger: s.stranger}
	oldClient := client.Certificate(t)
	waitForCheck(t, s, "passing", "healthy")
	server.Check(t, s.rotate)
	mesh.WaitFor(t, fmt.Sprintf("to serial %X\n", client.WaitNewCertificate(t, oldClient).Leaf.SerialNumber.Bytes()), throughClient)
	wantNoRestart(t, client)
	s.wantReloadCheckOK(t, server.Task)

	// With the new certificate the check fails for a server that has stopped answering, and passes again.
	signalNginx := func(name string) {
		s.NomadCLI(t, "alloc", "exec", "-i=false", "-task", "server", server.Task.AllocID, "/bin/sh", "-c",
			`master=$(cat local/nginx.pid); kill -`+name+` -$master`)
	}
	signalNginx("STOP")
	waitForCheck(t, s, "critical", "curl: (28)")
	signalNginx("CONT")
	waitForCheck(t, s, "passing", "healthy")
}

func waitForCheck(t *testing.T, s stage, status, output string) {
	t.Helper()
	cluster.Eventually(t, "the health check to be "+status, func() error {
		checks, _, err := s.Consul.Health().Checks("api", nil)
		if err == nil && (len(checks) != 1 || checks[0].Status != status || !strings.Contains(checks[0].Output, output)) {
			seen, _ := json.Marshal(checks)
			err = fmt.Errorf("the checks are %s", seen)
		}
		return err
	})
}

func testSiblings(t *testing.T, s stage) {
	mesh.PutVariable(t, s.Cluster, "exec-sibling", "token", mesh.Token)
	mesh.PutVariable(t, s.Cluster, "batch-sibling", "token", mesh.Token)
	nginx := s.run(t, "exec-sibling").Task(t, "nginx")
	server := mesh.Nginx{Task: nginx, Service: "reports", Greeting: "200 hello from exec", Caller: s.caller, Stranger: s.stranger}
	server.Check(t, s.rotate)
	s.wantReloadCheckOK(t, nginx)

	batch := s.run(t, "batch-sibling", "server="+nginx.Addr(t, "https"))
	curl := batch.Task(t, "curl")
	curl.WaitLog(t, "hello from exec", 1)
	for _, task := range []*cluster.Task{curl, batch.Task(t, "certs")} {
		if state := task.WaitDead(t); state.Failed || state.Restarts > 0 {
			t.Errorf("task %s: failed %t after %d restarts, want success first time", task.Name, state.Failed, state.Restarts)
		}
	}
}
