package deliver_test

import (
	"strings"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestDeliveryOutlastsPluginClientAndHost(t *testing.T) {
	c := ownCluster(t, cluster.Config{Client: cluster.NomadConfig{Plugin: `issuer = "servers"`}})
	job := c.Run(t, jobOf("restarts", service, supplier("certs", sidecar, deliver("app", "signal")), reader("app")))
	certs, app := job.Task(t, "certs"), job.Task(t, "app")
	waitLoaded(t, app, "start", certs)
	app.WaitRunning(t)

	c.Client.KillPlugin(t)
	renew(t, c, certs)
	waitLoaded(t, app, "hangup", certs)

	c.Client.Restart(t)
	renew(t, c, certs)
	waitLoaded(t, app, "hangup", certs)
	wantLoads(t, app, 3)
	wantOurMount(t, app)
	wantNoDriverEvents(t, certs)

	before := certs.Certificate(t)
	c.Client.PowerOff(t)
	c.Client.Start(t)
	app.WaitLog(t, "start: serial", 2)
	if certs.Certificate(t).Leaf.Equal(before.Leaf) {
		t.Fatal("the certificate outlived the reboot, so the reboot was not one")
	}
	waitLoaded(t, app, "start", certs)
	wantLoads(t, app, 4)
	wantOurMountOf(t, app, "65536k")
	wantNothingBeneathMount(t, app)
	wantNoKeyOnDisk(t, app)
	collect(t, c, job, certs)
}

func TestReloadsUnderNomadACLs(t *testing.T) {
	c := ownCluster(t, cluster.Config{NomadACL: true, Client: cluster.NomadConfig{
		Plugin: "issuer = \"servers\"\nnomad { token_file = \"@DIR@/nomad.token\" }",
	}})
	giveToken := func(t *testing.T, policy string) {
		token, _, err := c.Nomad.ACLTokens().Create(&nomad.ACLToken{Type: "client", Policies: []string{policy}}, nil)
		testkit.Must(t, err)
		c.WriteFile(t, "nomad.token", token.SecretID+"\n")
	}
	grant := func(t *testing.T, policy *nomad.ACLPolicy) {
		_, err := c.Nomad.ACLPolicies().Upsert(policy, nil)
		testkit.Must(t, err)
	}
	grant(t, &nomad.ACLPolicy{Name: "useless", Rules: `node { policy = "read" }`})
	grant(t, &nomad.ACLPolicy{Name: "least", Rules: `namespace "default" { capabilities = ["alloc-lifecycle"] }`})
	giveToken(t, "useless")

	t.Run("plugin's token", func(t *testing.T) {
		t.Parallel()
		job := c.Run(t, jobOf("plugin-token", service,
			supplier("certs", sidecar, deliver("app", "signal"), deliver("ap", "signal")), gate(), reader("app")))
		certs, app := job.Task(t, "certs"), job.Task(t, "app")
		certs.WaitEvent(t, "the plugin's Nomad token needs")

		// This token cannot read the job, so the reload alone finds out that one
		// task is pending and that the other does not exist.
		giveToken(t, "least")
		renew(t, c, certs)
		certs.WaitEvent(t, `no task "ap"`)
		open(t, job)
		waitLoaded(t, app, "start", certs)
		renew(t, c, certs)
		waitLoaded(t, app, "hangup", certs)
		if failures := certs.Events(t, "Cannot reload"); len(failures) > 0 {
			t.Errorf("a pending sibling was reported: %s", failures[0].DisplayMessage)
		}

		// With this token from the start, a name that is no task's never gets a key.
		job = c.Run(t, jobOf("least", service,
			supplier("certs", sidecar, deliver("app", "signal"), deliver("ap", "noop")), slowReader("app")))
		certs, app = job.Task(t, "certs"), job.Task(t, "app")
		certs.WaitRunning(t)
		wantNoKeyFor(t, c, certs, "ap")
		wantSignalHeldAfterRestart(t, c, certs, app)
	})

	t.Run("task's token", func(t *testing.T) {
		t.Parallel()
		job := c.Run(t, jobOf("task-token", service,
			supplier("certs", sidecar+"identity { env = true }", deliver("app", "signal")), reader("app")))
		certs, app := job.Task(t, "certs"), job.Task(t, "app")
		message := certs.WaitEvent(t, "the task's NOMAD_TOKEN needs the policy").DisplayMessage
		waitLoaded(t, app, "start", certs)
		renew(t, c, certs)

		// The policy is the one that the event spells out.
		rules := message[strings.Index(message, "namespace") : strings.Index(message, "}")+1]
		grant(t, &nomad.ACLPolicy{Name: "advised", Rules: rules, JobACL: &nomad.JobACL{Namespace: job.Namespace, JobID: job.ID}})
		waitLoaded(t, app, "hangup", certs)
		wantLoads(t, app, 2)
	})
}
