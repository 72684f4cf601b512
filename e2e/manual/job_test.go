package manual

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"regexp"
	"strings"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// list is count different entries in HCL, each from a format with one %d.
func list(count int, format string) string {
	entries := make([]string, count)
	for i := range entries {
		entries[i] = fmt.Sprintf("%q", fmt.Sprintf(format, i+1))
	}
	return "[" + strings.Join(entries, ", ") + "]"
}

// Nomad accepts each of these jobs, so it is the client that refuses them.
func TestMistakeInAJobFailsItOnceAndNamesTheKey(t *testing.T) {
	c := share(t)
	files := func(config string) job { return job{config: config} }
	program := func(config string) job { return job{script: "true", config: config} }
	const command = "command = \"/bin/true\"\n"
	const signal = "change_mode = \"signal\"\n"
	wantOutcomes(t, defaultNode(c), map[string]outcome{
		"an unknown key":           {files(`servcie = "web"`), "servcie"},
		"a long service":           {job{service: strings.Repeat("a", 129)}, "service:"},
		"no change_mode":           {files(command), "change_mode: is required"},
		"no change_script":         {program(`change_mode = "script"`), "change_script: is required"},
		"a key with no effect":     {program(`change_signal = "SIGUSR1"`), "change_signal: has no effect"},
		"args with no command":     {files(`args = ["a"]`), "args: has no effect"},
		"args as one string":       {files(command + "change_mode = \"noop\"\nargs = \"-c app.conf\""), "args:"},
		"too many args":            {files(command + "change_mode = \"noop\"\nargs = " + list(4097, "%d")), "limit of 4096"},
		"too many names":           {files("dns_names = " + list(101, "n%d.example.com")), "limit of 100"},
		"too many addresses":       {files("ip_addresses = " + list(101, "192.0.2.%d")), "limit of 100"},
		"a relative work_dir":      {program(`work_dir = "local"`), "work_dir:"},
		"SIGKILL":                  {program(signal + `change_signal = "SIGKILL"`), "change_signal:"},
		"a real-time signal":       {program(signal + `change_signal = 40`), "change_signal:"},
		"over a day":               {program(signal + `splay = "25h"`), "splay:"},
		"a writable key":           {files(`key_perms = "0660"`), "key_perms:"},
		"0600 as HCL1 sends it":    {files(`key_perms = 384`), "key_perms:"},
		"a password beyond ASCII":  {files(`pkcs12 { password = "é" }`), "pkcs12.password:"},
		"a name beyond ASCII":      {files(`dns_names = ["é.example.com"]`), "xn--"},
		"dns_names under agent":    {files(`dns_names = ["web.service.consul"]`), "dns_names: this node"},
		"ip_addresses under agent": {files(`ip_addresses = ["192.0.2.1"]`), "ip_addresses: this node"},
		"key_type under agent":     {files(`key_type = "rsa2048"`), "key_type: this node"},
		"unveil":                   {program(`unveil = ["r:/srv"]`), "unveil_by_task"},

		"the longest service":  {job{service: strings.Repeat("a", 128)}, ""},
		"the default key_type": {files(`key_type = "EC256"`), ""},
		"empty values":         {files("command = \"\"\nargs = []\ndns_names = []\nkey_type = \"\"\nsplay = \"\""), ""},
		"a signal by number":   {program(signal + "change_signal = 1\nsplay = \"1m30s\"\nkey_perms = 600"), ""},
		"a list of one":        {files(command + "change_mode = \"noop\"\nargs = \"a\""), ""},
	})
}

func TestServiceNames(t *testing.T) {
	c := share(t)
	const notAName = "is not a service name"
	for _, n := range []struct {
		node
		consul string
	}{{defaultNode(c), ""}, {serversNode(c), "belongs to Consul itself"}} {
		wantOutcomes(t, n.node, map[string]outcome{
			"consul": {job{service: "consul"}, n.consul},
			"_x":     {job{service: "_x"}, ""},
			"0.A-_":  {job{service: "0.A-_"}, ""},
			"-x":     {job{service: "-x"}, notAName},
			".x":     {job{service: ".x"}, notAName},
		})
	}
}

func TestNomadItselfRefusesAnEmptyConfig(t *testing.T) {
	c := share(t)
	task := defaultNode(c).run(t, replace(t, job{}.hcl(), `service = "web"`, "")).Task(t, "task")
	wantRefusal(t, task, "Root value must be object")
}

func TestWhatIsFilledInInArguments(t *testing.T) {
	c := share(t)
	task := job{config: `
		command     = "/usr/bin/printf"
		args        = ["%s\\n", "${NOMAD_TASK_NAME}", "$$${NOMAD_TASK_NAME}"]
		change_mode = "noop"`}.run(t, defaultNode(c))
	unknown := job{config: `
		command     = "/bin/echo"
		args        = ["${LEAF_CERT_FILE}"]
		change_mode = "noop"`}.run(t, defaultNode(c))
	wantOutput(t, task, "task\n${NOMAD_TASK_NAME}\n")
	wantRefusal(t, unknown, "LEAF_CERT_FILE")
}

var fileRow = regexp.MustCompile("(?m)^\\| `(\\w+\\.(?:pem|p12))` \\| `(LEAF_\\w+)` \\| (.*) \\|$")

func TestFilesAndVariablesAreThoseOfTheJobReference(t *testing.T) {
	c := share(t)
	rows := fileRow.FindAllStringSubmatch(readPage(t, "docs/job.md"), -1)
	script, want := `cd "$LEAF_DIR"; ls | wc -l; env | grep -c '^LEAF_.*_FILE='`, fmt.Sprintf("%d\n%[1]d\n", len(rows))
	for _, row := range rows {
		file, variable, mode := row[1], row[2], "644"
		if strings.HasPrefix(row[3], "The key") {
			mode = "640"
		}
		script += fmt.Sprintf(`; [ "$%s" = "$NOMAD_SECRETS_DIR/tls/%s" ] && [ -O %[2]s ] && readlink %[2]s && stat -L -c %%a %[2]s`, variable, file)
		want += fmt.Sprintf("..data/%s\n%s\n", file, mode)
	}
	script += `; cat key.pem cert.pem | cmp - combined.pem; openssl pkcs12 -in keystore.p12 -passin pass:secret -nodes | grep -c 'BEGIN PRIVATE'`
	withStores := job{script: script, config: "key_perms = \"0640\"\npkcs12 { password = \"secret\" }"}.run(t, defaultNode(c))
	plain := job{script: `ls "$LEAF_DIR"; env | grep -c '^LEAF_.*STORE'; true`}.run(t, defaultNode(c))
	wantOutput(t, withStores, want+"1\n")
	wantOutput(t, plain, "ca.pem\ncert.pem\ncombined.pem\nkey.pem\n0\n")
}

func TestFilesStayUntilNomadCollectsTheAllocation(t *testing.T) {
	c := share(t)
	task := job{script: "true"}.run(t, defaultNode(c))
	equal(t, "whether the task failed", task.WaitDead(t).Failed, false)
	wantCertificate(t, task, "web")
	cluster.Eventually(t, "the allocation to be collected", func() error {
		err := task.Client.API.Allocations().GC(&nomad.Allocation{ID: task.AllocID}, nil)
		if _, statErr := os.Lstat(task.Path("secrets")); !errors.Is(statErr, fs.ErrNotExist) {
			return errors.Join(err, errors.New("its secrets are still there"))
		}
		return nil
	})
}

func TestRestartModeUsesItsOwnSignalAndNoRestartAttempt(t *testing.T) {
	n := serversNode(share(t))
	const traps = `trap 'echo TERM; exit 1' TERM; trap 'echo USR1' USR1; trap 'echo USR2; exit 0' USR2; echo start; ` + idle
	const nomads = "kill_signal = \"SIGUSR2\"\nshutdown_delay = \"1h\""
	const restart = "change_mode = \"restart\"\nsplay = 0\n"
	polite := job{script: traps, task: nomads, config: restart}.start(t, n)
	// USR1 does not end the script, so it takes SIGKILL.
	stubborn := job{script: traps, task: nomads, config: restart + "restart_signal = \"usr1\"\nrestart_timeout = \"2s\""}.start(t, n)
	for _, task := range []*cluster.Task{polite, stubborn} {
		wantOutput(t, task, "start\n")
		n.renew(t, task)
	}
	for task, want := range map[*cluster.Task]string{polite: "start\nTERM\nstart\n", stubborn: "start\nUSR1\nstart\n"} {
		wantOutput(t, task, want)
		equal(t, "restarts", task.State(t).Restarts, 0)
		n.c.NomadCLI(t, "alloc", "stop", "-detach", "-no-shutdown-delay", task.AllocID)
		wantOutput(t, task, want+"USR2\n")
	}
}

func TestChangeScriptRunsInsideTheTaskAndHasATimeout(t *testing.T) {
	testkit.NeedRoot(t, "for a task to have its own /tmp and cgroup")
	n := serversNode(share(t))
	withScript := func(script, timeout string) job {
		return job{script: `echo "$(id -u) $(cat /proc/self/cgroup)" >/tmp/task; ` + idle, config: fmt.Sprintf(`
			change_mode = "script"
			change_script {
			  command = "/bin/sh"
			  args    = ["-c", %q]
			  timeout = %q
			}`, script, timeout)}
	}
	inside := withScript(`[ "$(id -u) $(cat /proc/self/cgroup)" = "$(cat /tmp/task)" ] && echo same >local/seen || echo other >local/seen`, "").start(t, n)
	slow := withScript("sleep 1000", "500ms").start(t, n)
	n.renew(t, inside)
	n.renew(t, slow)
	equal(t, "the script's user, cgroup and /tmp", inside.ReadFile(t, "local/seen"), "same\n")
	slow.WaitEvent(t, "timeout of 500ms")
}

// dirOutsideTmp is open to everyone. In /tmp, a path would inherit rights from
// the task's own /tmp.
func dirOutsideTmp(t *testing.T) string {
	t.Helper()
	dir, err := os.MkdirTemp("/var/tmp", "leaf")
	testkit.Must(t, err)
	t.Cleanup(func() { testkit.Must(t, os.RemoveAll(dir)) })
	testkit.Must(t, os.Chmod(dir, 0o777))
	return dir
}

func TestUnveilLetters(t *testing.T) {
	n := serversNode(share(t))
	tasks := map[*cluster.Task]string{}
	for letters, want := range map[string]string{"r": "r", "w": "w", "rx": "rx", "rwc": "rwc"} {
		dir := dirOutsideTmp(t)
		program := dir + "/program"
		testkit.Must(t, errors.Join(os.WriteFile(program, []byte("#!/bin/sh\n"), 0o600), os.Chmod(program, 0o777)))
		tasks[job{config: fmt.Sprintf(`unveil = ["%s:%s"]`, letters, dir), script: fmt.Sprintf(`
			cat %[1]s >/dev/null && printf r
			(echo >>%[1]s) && printf w
			%[1]s && printf x
			mkdir %[1]s.d && printf c
			echo`, program)}.run(t, n)] = want + "\n"
	}
	for task, want := range tasks {
		wantOutput(t, task, want)
	}
}
