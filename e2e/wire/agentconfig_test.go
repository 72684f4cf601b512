package wire

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/control"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// An agentFile is given to a real Nomad client and to doctor, after the files of
// the harness. STATE in its text stands for a state_dir.
type agentFile struct {
	text string
	// exits is what Nomad logs as it gives up. It is empty if Nomad starts.
	exits string
	// sets lists the keys that the started plugin has at other than their default.
	sets []string
	// fails matches doctor's line about the file. It is empty if doctor passes it.
	fails string
}

func inConfig(body string) string {
	return "plugin \"nomad-driver-leaf\" {\nconfig {\nstate_dir = STATE\n" + body + "\n}\n}"
}

func workingFiles() map[string]agentFile {
	return map[string]agentFile{
		"flags and lists": {
			text: inConfig(`require_rule = true  allow_low_ports = "true"  allow_commands = false  allow_users = []  allow = []`),
			sets: []string{"allow_commands", "allow_low_ports", "allow_users", "require_rule"},
		},
		"other spellings of a flag": {
			text: inConfig(`require_rule = 1  allow_low_ports = "True"  allow_commands = "0"`),
			sets: []string{"allow_commands", "allow_low_ports", "require_rule"},
		},
		"escapes and comments": {
			text: inConfig(`"//" = "a comment"  consul { token_file = "/$${a}/%%{b}/$c/$$/100%" }  metrics_address = ""`),
			sets: []string{"consul.token_file"},
		},
		"two config blocks": {
			text: `Plugin "nomad-driver-leaf" { args = []  Config { state_dir = STATE  allow_users = ["a"] }  config { allow_users = ["b"]  require_rule = true } }`,
			sets: []string{"allow_users", "require_rule"},
		},
		"JSON": {
			text: `{"client": {"meta": {"a": "b"}}, "plugin": {"nomad-driver-leaf": {"config": {"state_dir": STATE, "allow_users": [], "issuer": "servers",
				"sandbox": null, "consul": {"server_tls": {"server_name": "a"}},
				"allow": [{"namespace": "*", "job": "a", "services": ["a"]}, {"namespace": "*", "job": "b", "ip_ranges": ["10.0.0.1"]}]}}}}`,
			sets: []string{"allow", "allow_users", "consul.server_tls", "consul.server_tls.server_name", "issuer"},
		},
	}
}

// Nomad starts with each of these, but leaves out a setting.
func ignoredFiles() map[string]agentFile {
	return map[string]agentFile{
		"key outside config": {
			text:  `plugin "nomad-driver-leaf" { require_rule = true  config { state_dir = STATE } }`,
			fails: `plugin block .*ignores require_rule`,
		},
		"config outside the block": {
			text:  `plugin "nomad-driver-leaf" {}  config { require_rule = true }`,
			fails: `plugin block .*ignores a config block`,
		},
		"key twice": {
			text:  inConfig("require_rule = true\nrequire_rule = false"),
			fails: `plugin block .*require_rule is set twice`,
		},
		"block twice in a file": {
			text:  inConfig("require_rule = true") + "\nplugin \"nomad-driver-leaf\" {}",
			fails: `plugin block .*ignores all but the last`,
		},
		"second block named for the driver": {
			text:  `plugin "leaf" { config { require_rule = true } }`,
			fails: `plugin block .*"leaf"`,
		},
		"JSON config of blocks alone": {
			text:  `{"plugin": {"nomad-driver-leaf": {"config": {"consul": {"token_file": "/token"}}}}}`,
			fails: `plugin block .*holds only blocks`,
		},
	}
}

func fatalFiles() map[string]agentFile {
	block := func(body, exits, fails string) agentFile {
		return agentFile{text: inConfig(body), exits: exits, fails: "plugin block .*" + fails}
	}
	return map[string]agentFile{
		"variable":           block(`consul { token_file = "${CREDENTIALS_DIRECTORY}/t" }`, "Variables not allowed", `consul\.token_file.*template`),
		"variable in a list": block(`allow { namespace = "*" job = "*" services = ["${job}"] }`, "Variables not allowed", `services.*template`),
		"directive":          block(`consul { token_file = "/%{host}" }`, "Invalid template control keyword", `token_file.*template`),
		"unknown key":        block(`isuer = "agent"`, "isuer", `"isuer": unknown key`),
		"unknown empty list": block(`allowed_users = []`, "allowed_users", `"allowed_users": unknown key`),
		"unknown inner list": block(`consul { server = [] }`, "server", `consul\."server": unknown key`),
		"key in upper case":  block(`Issuer = "agent"`, "Issuer", `"Issuer": unknown key`),
		"labelled rule":      block(`allow "web" { namespace = "*" job = "*" services = ["a"] }`, "web", `"web": unknown key`),
		"no brackets":        block(`allow { namespace = "*" job = "*" services = "a" }`, "list of string required", `brackets`),
		"two consul blocks":  block(`consul {} consul {}`, "Duplicate consul block", `appears 2 times`),
		"not a flag":         block(`require_rule = "yes"`, "require_rule", `write true or false`),
		"list for a flag":    block(`require_rule = [true]`, "string required", `require_rule`),
		"no unit":            block(`start_timeout = 60`, "has no unit", `has no unit`),
		"args": {
			text:  `plugin "nomad-driver-leaf" { args = ["-v"]  config { state_dir = STATE } }`,
			exits: "failed to fingerprint plugin", fails: `plugin block .*args`,
		},
		"unknown agent key": {text: `plugins_dir = "/opt"`, exits: "unexpected keys plugins_dir", fails: `config .*plugins_dir`},
		"block inside client": {
			text:  `client { plugin "nomad-driver-leaf" { config {} } }`,
			exits: "client unexpected keys", fails: `config .*plugin`,
		},
		"broken link in plugin_dir": {text: `plugin_dir = "@DIR@/broken"`, exits: "failed to stat", fails: `plugin file .*broken link`},
		"relative plugin_dir":       {text: `plugin_dir = "plugins"`, exits: "absolute path", fails: `(config|plugin file) .*absolute`},
		"syntax":                    {text: inConfig(`issuer = servers`), exits: "Unknown token", fails: `config .*Unknown token`},
	}
}

func TestDoctorAndNomadAgreeOnAgentFiles(t *testing.T) {
	c := cluster.Start(t, cluster.Config{NoNomad: true})
	c.AddNomad(t, cluster.NomadConfig{Server: true}).WaitReady(t)
	broken := filepath.Join(c.Dir, "broken")
	testkit.Must(t, errors.Join(os.Mkdir(broken, 0o755), os.Symlink("gone", broken+"/other"), os.Symlink(c.PluginBinary(t), broken+"/nomad-driver-leaf")))
	for kind, files := range map[string]map[string]agentFile{"working": workingFiles(), "ignored": ignoredFiles(), "fatal": fatalFiles()} {
		for name, file := range files {
			t.Run(kind+"/"+name, func(t *testing.T) {
				t.Parallel()
				stateDir := filepath.Join(c.Dir, strings.ReplaceAll(name, " ", "-"))
				// The harness adds no key of its own that the block mentions.
				client := c.AddNomad(t, cluster.NomadConfig{
					Plugin: fmt.Sprintf("state_dir = %q\n# no unveil_paths, no allow_users", stateDir),
					HCL:    strings.ReplaceAll(file.text, "STATE", fmt.Sprintf("%q", stateDir)),
				})
				started := awaitStartOrExit(t, client)
				if started != (file.exits == "") || !strings.Contains(client.Log(), file.exits) {
					t.Errorf("Nomad started: %t, want it to log %q:\n%s", started, file.exits, client.Log())
				}
				if started {
					wantInForce(t, stateDir, file.sets)
				}
				// With no nomad on PATH, doctor has only its own list of the agent's keys.
				for _, path := range []string{filepath.Dir(client.Config.Binary), ""} {
					wantVerdict(t, runDoctor(t, c, client, "PATH="+path), file)
				}
				if started {
					client.Stop(t)
				}
			})
		}
	}
}

func awaitStartOrExit(t *testing.T, client *cluster.NomadAgent) (started bool) {
	t.Helper()
	cluster.Eventually(t, client.Name+" to start or exit", func() error {
		if started = strings.Contains(client.Log(), "Nomad agent started"); !started && client.Running() {
			return errors.New("it has done neither")
		}
		return nil
	})
	return started
}

func runDoctor(t *testing.T, c *cluster.Cluster, client *cluster.NomadAgent, env ...string) string {
	t.Helper()
	doctor := client.Command(t, c.PluginBinary(t), "doctor", "-config", client.ConfigDir)
	doctor.Env = slices.Concat(client.Env, env)
	out, err := doctor.CombinedOutput()
	if doctor.ProcessState == nil {
		t.Fatal(err)
	}
	return string(out)
}

func wantVerdict(t *testing.T, out string, file agentFile) {
	t.Helper()
	has := func(pattern string) bool { return regexp.MustCompile("(?m)^" + pattern).MatchString(out) }
	switch {
	case file.fails != "" && !has("FAIL  "+file.fails):
		t.Errorf("want a failure that matches %s:\n%s", file.fails, out)
	// The settings check shows that doctor read each value as Nomad did.
	case file.fails == "" && (has(`FAIL  (config|plugin)`) || !has(`ok    settings `)):
		t.Errorf("want the files to pass, and to be in force:\n%s", out)
	}
}

func wantInForce(t *testing.T, stateDir string, sets []string) {
	t.Helper()
	var plugin control.Plugin
	cluster.Eventually(t, "the plugin to answer", func() (err error) {
		plugin, err = control.Inspect(t.Context(), stateDir)
		return err
	})
	if plugin.Report == nil {
		t.Fatal("the plugin gives no report")
	}
	inForce := plugin.Report.Settings
	defaults, err := config.DecodePlugin(map[string]any{"state_dir": stateDir}, func(name string) string { return inForce.Environment.Values[name] })
	if got := inForce.Differences(defaults.Summary()); err != nil || !slices.Equal(got, sets) {
		t.Errorf("the plugin has %q set, want %q (%v)", got, sets, err)
	}
}
