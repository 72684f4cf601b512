package daytwo_test

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

func connect(proxy, config string) string {
	return strings.ReplaceAll(fmt.Sprintf(`network { mode = "bridge" };service {;name = "web";port = "8080";connect {;sidecar_service {;proxy {;%s;};};`+
		`sidecar_task {;name = "t";driver = "leaf";config {;%s;proxy {};};};};};`, proxy, config), ";", "\n") + idle
}

const (
	quiet = program + `change_mode = "noop";`
	ports = "network {\nport \"a\" {}\nport \"b\" {}\n}\n"
	idle  = "task \"app\" {\ndriver = \"raw_exec\"\nconfig {\ncommand = \"/bin/sleep\"\nargs = [\"1000\"]\n}\n}\n"
	noop  = `change_mode = "noop"`
)

// Nomad refuses these in its own words, before the driver is asked.
var refusedByNomad = []string{"Root value must be object", "change_mod", "NOMAD_PORT_c", "LEAF_CERT_FILE"}

var finding = regexp.MustCompile(`(?m)^(?:error|warning): group "g", task "t": (?:proxy: )?(.*)`)

// Where validate has a finding, a real start has an event with the same words. Where it has none, the task runs.
func (w *world) validateAgreesWithAStart(t *testing.T) {
	for i, c := range []struct{ want, group string }{
		{"", leaf("", "")},
		{"", leaf(quiet+`dns_names = ["web.example.test"]`, `user = "nobody"`)},
		{"", leaf(program+`change_mode = "restart";stagger = "1m";stagger_slot = "${meta.slot}"`, "")},
		{"", leaf(program+`change_mode = "${MODE}";change_signal = "hup"`, `template {;data = "MODE=signal";destination = "local/env";env = true;}`)},
		{"", ports + leaf(`proxy {;inbound {;listen = "${NOMAD_PORT_a}";to = "${NOMAD_PORT_b}";};}`, "")},
		{"", idle + sibling("b", "") + leaf(deliver("app", noop)+deliver("b", noop+`;reload_check { address = 8443 }`), supplier)},
		{"", connect(`upstreams {;destination_name = "db";local_bind_port = 5432;}`, `service = "web"`)},

		{"Root value must be object", "task \"t\" {\ndriver = \"leaf\"\nconfig {}\n}"},
		{"change_mod", leaf(program+`change_mod = "noop"`, "")},
		{"NOMAD_PORT_c", ports + leaf(quiet+`args = ["${NOMAD_PORT_c}"]`, "")},
		{"LEAF_CERT_FILE", leaf(quiet+`args = ["${LEAF_CERT_FILE}"]`, "")},
		{"change_mode", leaf(program, "")},
		{"is not known", leaf(program+`change_mode = "${MODE}"`, `env { MODE = "hup" }`)},
		{"has no effect", leaf(quiet+`change_signal = "hup"`, "")},
		{"no room for two slots", leaf(program+`change_mode = "restart";stagger = "4m"`, "")},
		{"neither loopback", leaf(quiet+`reload_check { address = "192.0.2.7:443" }`, "")},
		{`"db"`, strings.Replace(leaf("", ""), `"web"`, `"db"`, 1)},
		{"db.example.test", leaf(`dns_names = ["db.example.test"]`, "")},
		{"allow_users", leaf(quiet, `user = "root"`)},
		{"unveil_by_task", leaf(quiet+`unveil = ["r:/srv"]`, "")},

		{"not a prestart task", idle + leaf(deliver("app", noop), "")},
		{"will never start", idle + leaf(deliver("app", noop), `lifecycle { hook = "prestart" }`)},
		{`has no task "ap"`, idle + leaf(deliver("ap", noop), supplier)},
		{"that is this task", idle + leaf(deliver("t", noop), supplier)},

		{"below 1024", leaf(`proxy {;inbound {;listen = 443;to = 8080;};}`, "")},
		{"loopback", leaf(`proxy {;inbound {;listen = 8443;to = "192.0.2.7:8080";};}`, "")},
		{"sidecar", leaf(`proxy {}`, "")},
		{"envoy_public_listener_json", connect(`config { envoy_public_listener_json = "{}" }`, `service = "web"`)},
	} {
		t.Run(fmt.Sprint(i, " ", c.want), func(t *testing.T) {
			t.Parallel()
			hcl := job(fmt.Sprint("job", i), c.group)
			cmd := w.Client.Command(t, w.PluginBinary(t), "validate", "-config", w.Client.ConfigDir, "-")
			cmd.Env = []string{"PATH=" + filepath.Dir(cluster.NomadBinary(t))}
			cmd.Stdin = strings.NewReader(strings.ReplaceAll(hcl, "@BIN@", w.BinDir))
			out, _ := cmd.CombinedOutput() // the exit status is checked below
			found := finding.FindAllStringSubmatch(string(out), -1)
			if len(found) != min(len(c.want), 1) || !strings.Contains(string(out), c.want) || (cmd.ProcessState.ExitCode() == 1) != strings.HasPrefix(string(out), "error: ") {
				t.Fatalf("validate exited %d, want the finding %q alone:\n%s", cmd.ProcessState.ExitCode(), c.want, out)
			}
			task := w.Run(t, hcl).Task(t, "t")
			switch {
			case c.want == "":
				task.WaitRunning(t)
			case slices.Contains(refusedByNomad, c.want):
				if event := task.WaitEvent(t, "Failed Validation"); !strings.Contains(event.DisplayMessage, c.want) {
					t.Errorf("Nomad says %q", event.DisplayMessage)
				}
			default:
				task.WaitEvent(t, found[0][1])
			}
		})
	}
}
