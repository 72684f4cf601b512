package validate

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/hashicorp/hcl"
	"github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// jobWith has a prestart task with this config, in HCL 1, beside a task "app".
func jobWith(t *testing.T, block string) *api.Job {
	var raw map[string]any
	testkit.Must(t, hcl.Decode(&raw, block))
	job := api.NewServiceJob("shop", "shop", "", 0).AddTaskGroup(api.NewTaskGroup("g", 1).AddTask(api.NewTask("app", "docker")).
		AddTask(&api.Task{Name: "t", Driver: "leaf", Config: raw, Env: map[string]string{"MODE": "hup"}, Lifecycle: &api.TaskLifecycle{Hook: "prestart", Sidecar: true}}))
	job.TaskGroups[0].Networks = []*api.NetworkResource{{DynamicPorts: []api.Port{{Label: "a-b"}, {Label: "low", To: 80}}}}
	text, err := json.Marshal(job)
	testkit.Must(t, err)
	job, err = decodeJob(text)
	testkit.Must(t, err)
	return job
}

var strict = &Node{
	config.Plugin{AllowCommands: true, RequireRule: true, Proxy: config.ProxyAllowed, Consul: config.Consul{Domain: "consul"},
		Rules: []config.Rule{{Namespace: "default", Job: "shop", Services: []string{"web", "shop"}, OwnAddresses: true}}},
	issuer.Capabilities{Names: true},
}

const program = `service = "web" command = "x" `

func TestWhatOnlyANodeKnowsIsNoMistake(t *testing.T) {
	unknown := func(keys ...string) string { return strings.Join(keys, ` = "${meta.x}" `) + ` = "${meta.x}" ` }
	blocks := []string{
		`service = "${NOMAD_JOB_NAME}"`,
		`service = "${lower(meta.x)}" dns_names = ["a.test"]`,
		program + unknown("change_mode") + `change_signal = "usr1"`,
		program + unknown("change_mode", "roots_change_mode") + `restart_timeout = "1s" change_script { command = "x" }`,
		program + unknown("splay") + `change_mode = "restart" stagger = "1h"`,
		program + unknown("stagger") + `change_mode = "restart" stagger_slot = 7`,
		program + unknown("workload_api"),
		program + `change_mode = "noop" ip_addresses = ["192.0.2.7"] unveil = ["r:${NOMAD_ALLOC_DIR}"] ulimit { nofile = "${X}" } args = ["$${LEAF_DIR}"]`,
		`service = "web" proxy { upstream { service = "db" listen = "unix://${NOMAD_ALLOC_DIR}/tmp/a" users = ["no-such-user"] } }`,
		`service = "web" proxy { inbound { listen = "${NOMAD_PORT_connect_proxy_web}" to = "${NOMAD_ADDR_a_b}" } }`,
	}
	// So that a new key cannot be forgotten, each is in this block as a variable.
	var everyKey func(config.Schema) string
	everyKey = func(schema config.Schema) (text string) {
		for _, key := range schema {
			switch {
			case key.Name == "change_script" || key.Kind == config.Map:
			case key.Keys != nil:
				text += key.Name + " { " + everyKey(key.Keys) + "} "
			case key.Kind == config.List || key.Kind == config.StrictList:
				text += key.Name + ` = ["${meta.x}"] `
			default:
				text += unknown(key.Name)
			}
		}
		return text
	}
	for _, block := range append(blocks, everyKey(config.TaskSchema())) {
		if findings, tasks := Check(jobWith(t, block), "default", strict); len(findings) > 0 || tasks != 1 {
			t.Errorf("%s: %v in %d tasks", block, findings, tasks)
		}
	}
}

func TestAVariableHidesNoOtherMistake(t *testing.T) {
	for block, want := range map[string]string{
		program + `change_mode = "${MODE}"`:                                                           `"hup" is not known`,
		program + `change_mode = "${X}" change_signal = "usr1" splay = "soon"`:                        `splay: "soon" is not a duration`,
		`service = "${X}" key_type = "dsa"`:                                                           `key_type`,
		`service = "web" dns_names = ["${X}", "a.test"]`:                                              `grants this job DNS name "a.test";`,
		`service = "web" proxy { inbound { listen = "${NOMAD_PORT_low}" to = 1 } }`:                   `no port below 1024`,
		`service = "web" proxy { inbound { listen = "${NOMAD_PORT_a_b}" to = "${NOMAD_PORT_a_b}" } }`: `127.0.0.1:${NOMAD_PORT_a_b} is one of the proxy's own`,
	} {
		if findings, _ := Check(jobWith(t, block), "default", strict); len(findings) != 1 || findings[0].Warning || !strings.Contains(findings[0].Message, want) {
			t.Errorf("%s: %v, want %s", block, findings, want)
		}
	}
}

func TestReplicasThatWouldRestartTogetherGetAWarning(t *testing.T) {
	const staggered = program + `change_mode = "restart" stagger = "1m" `
	for _, c := range []struct {
		block, kind string
		count       int
		want        string
	}{
		{staggered, "service", 5, "[]"},
		{staggered, "service", 6, "indexes 0 and 5 restart together"},
		{staggered + "stagger_slot = 1", "service", 2, "all have stagger_slot 1"},
		{staggered, "system", 1, "has the index 0"},
		{staggered + `stagger_slot = "${meta.slot}"`, "system", 1, "[]"},
	} {
		job := jobWith(t, c.block)
		job.Type, job.TaskGroups[0].Count = &c.kind, &c.count
		if findings, _ := Check(job, "default", nil); !strings.Contains(fmt.Sprint(findings), c.want) || len(findings) > 0 && !findings[0].Warning {
			t.Errorf("%+v: %v", c, findings)
		}
	}
}
