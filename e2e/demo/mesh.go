package main

import (
	"fmt"
	"os"
	"strings"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const meshFile = "example/mesh.nomad.hcl"

// showMesh has two plain programs talk, be cut off by a deny, and talk again.
func showMesh(t cluster.TB, c *cluster.Cluster) {
	step("Building and running %s: two programs that know nothing of TLS", meshFile)
	vars := []string{"program=" + c.Build(t, "example/plain")}
	// Without a dynamic user, the upstream must name the user that calls it.
	if os.Geteuid() != 0 {
		vars = append(vars, fmt.Sprintf(`users=["%d"]`, os.Geteuid()))
	} else if !c.Client.Version.AtLeast(1, 8) {
		vars = append(vars, `users=["nobody"]`)
	}
	job := c.RunFile(t, meshFile, vars...)
	visitor, greeter := job.Task(t, "visitor"), job.Task(t, "greeter")
	showNext(t, "visitor", visitor.Stdout, "reply from")

	step("Writing an intention that denies visitor -> greeter")
	intentions := c.Consul.Connect()
	intention := &consul.Intention{SourceName: "visitor", DestinationName: "greeter", Action: consul.IntentionActionDeny, SourceType: consul.IntentionSourceConsul}
	var err error
	intention.ID, _, err = intentions.IntentionCreate(intention, nil) //nolint:staticcheck // its successor needs Consul 1.9
	testkit.Must(t, err)
	showNext(t, "greeter", greeter.Stderr, "denied visitor")
	showNext(t, "visitor", visitor.Stdout, "cut off")

	step("Changing it to allow")
	intention.Action = consul.IntentionActionAllow
	_, err = intentions.IntentionUpdate(intention, nil) //nolint:staticcheck // the same
	testkit.Must(t, err)
	showNext(t, "visitor", visitor.Stdout, "reply from")
}

// showNext prints the next line of a log that holds text.
func showNext(t cluster.TB, task string, log func() string, text string) {
	seen := len(log())
	cluster.Until(t, fmt.Sprintf("%s to log %q", task, text), func() bool {
		for line := range strings.Lines(log()[seen:]) {
			if strings.Contains(line, text) && strings.HasSuffix(line, "\n") {
				fmt.Printf("    %s | %s", task, line)
				return true
			}
		}
		return false
	})
}
