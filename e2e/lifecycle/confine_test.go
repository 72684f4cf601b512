package lifecycle_test

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	nomad "github.com/hashicorp/nomad/api"
	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/testkit"
)

func (r run) allowed(t *testing.T, scripts ...string) {
	t.Helper()
	for _, script := range scripts {
		if output, code := r.exec(t, script); code != 0 {
			t.Errorf("%s: failed with %d: %s", script, code, output)
		}
	}
}

func (r run) denied(t *testing.T, scripts ...string) {
	t.Helper()
	for _, script := range scripts {
		if output, code := r.exec(t, script); code == 0 || code == 127 {
			t.Errorf("%s: ended with %d, want it denied: %s", script, code, output)
		}
	}
}

// Where the job names a user both tasks have it, so only the sandbox stands between them.
func TestCoreConfinement(t *testing.T) {
	t.Parallel()
	c := shared.Get(t)
	users := []string{""}
	if os.Geteuid() == 0 {
		users = append(users, "nobody", "root")
	}
	for _, user := range users {
		t.Run("user "+user, func(t *testing.T) {
			t.Parallel()
			j := newJob("leaf", "echo reopened >/dev/stdout && "+serving)
			j.task.User = user
			sibling := *j.task
			sibling.Name = "sibling"
			j.group.Tasks = append(j.group.Tasks, &sibling)
			r := j.start(t, c)
			other := run{r.job.Task(t, "sibling"), r.job, c}
			other.WaitRunning(t)
			othersDirs, _ := other.exec(t, `echo "$NOMAD_SECRETS_DIR $NOMAD_ALLOC_DIR"`)
			othersSecrets, othersAlloc, _ := strings.Cut(othersDirs, " ")

			r.allowed(t,
				`grep -q 'PRIVATE KEY' "$NOMAD_SECRETS_DIR/tls/key.pem" && grep -q 'PRIVATE KEY' "$LEAF_KEY_FILE"`,
				`touch "$NOMAD_TASK_DIR/a" "$NOMAD_SECRETS_DIR/a" "$NOMAD_ALLOC_DIR/a" "$NOMAD_ALLOC_DIR/data/a" "$HOME/a" && mktemp`,
				`grep -q '^NoNewPrivs:.1' /proc/self/status && grep -qE '^CapEff:.0+$' /proc/self/status`)
			other.allowed(t, `cat "$NOMAD_ALLOC_DIR/a" && touch "$NOMAD_ALLOC_DIR/b"`)
			r.denied(t,
				"cat "+other.Path("secrets/tls/key.pem"), "cat "+othersSecrets+"/tls/key.pem",
				"cat "+c.Client.DataDir+"/client/secret-id", "cat "+c.Client.ConfigDir+"/1-base.hcl", "ls "+c.Client.StateDir,
				fmt.Sprintf("cat /proc/%d/environ", c.Client.PID()),
				"env | grep "+agentSecret[1:], // not whole, since Nomad logs exec commands and another test reads that log
				`ln -s /etc/passwd "$NOMAD_ALLOC_DIR/logs/web.stdout.1"`, `ln -s /etc/passwd `+othersAlloc+`/logs/web.stdout.1`,
				`ln -s /etc/passwd `+r.AllocDir+`/alloc/logs/web.stdout.1`, `cd "$NOMAD_ALLOC_DIR" && mv logs old`)
		})
	}
}

func TestCoreDefaultUser(t *testing.T) {
	testkit.NeedRoot(t, "to run tasks as other users")
	t.Parallel()
	c := shared.Get(t)
	j := newJob("leaf", `test -r "$LEAF_KEY_FILE" && id -u; `+serving)
	j.group.Count = new(2)
	var users []string
	for _, task := range c.Submit(t, j.Job).Tasks(t, "web", 2) {
		task.WaitLog(t, "ready", 1)
		users = append(users, strings.Fields(task.Stdout())[0])
	}
	if !c.Client.Version.AtLeast(1, 8) {
		equal(t, "the users", fmt.Sprint(users), "[65534 65534]")
	} else if users[0] == users[1] || len(users[0]) != 5 || users[0][0] != '8' {
		t.Errorf("the users are %v, want two dynamic ones", users)
	}
}

func TestRefusalsNameTheirFix(t *testing.T) {
	t.Parallel()
	c := shared.Get(t)
	tool := c.WriteFile(t, "tools/hello", "#!/bin/sh\necho hello\n")
	testkit.Must(t, os.Chmod(tool, 0o755))
	for want, change := range map[string]func(job){
		"unveil_paths": func(j job) { j.task.Config["command"] = tool },
		"work_dir":     func(j job) { j.task.Config["work_dir"] = "/no/such/dir" },
		"user":         func(j job) { j.task.User = "daemon" },
		"volume": func(j job) {
			j.group.Volumes = map[string]*nomad.VolumeRequest{"files": {Name: "files", Type: "host", Source: "files"}}
			j.task.VolumeMounts = []*nomad.VolumeMount{{Volume: new("files"), Destination: new("/files")}}
		},
	} {
		t.Run(want, func(t *testing.T) {
			t.Parallel()
			j := newJob("leaf", serving)
			change(j)
			r := j.submit(t, c)
			equal(t, "whether the task failed", r.WaitDead(t).Failed, true)
			r.WaitEvent(t, want)
		})
	}
	j := newJob("leaf", "")
	j.task.Config["command"], j.task.Config["unveil"] = tool, []string{"rx:" + filepath.Dir(tool)}
	j.submit(t, c).WaitLog(t, "hello", 1)
}

// The task leaves links and pipes wherever the plugin will next look, and is restarted.
func TestHostileTaskDirectoriesLeadNowhere(t *testing.T) {
	t.Parallel()
	c := shared.Get(t)
	for name, trap := range map[string]string{
		"directories": `rm -rf secrets/tls local tmp && for d in secrets/tls local tmp; do ln -s "$BAIT" $d || exit; done`,
		"files":       `cd secrets && rm -rf tls && mkdir tls && cd tls && ln -s "$BAIT" ..data && ln -s "$BAIT/file" key.pem && ln -s "$BAIT/new" ca.pem`,
		"pipes":       `cd secrets && rm -rf tls && mkdir tls && cd tls && mkfifo ..data key.pem cert.pem`,
		"pipe":        `rm -rf secrets/tls && mkfifo secrets/tls`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			bait := filepath.Dir(c.WriteFile(t, "bait-"+name+"/file", "bait"))
			before := describeTree(t, bait)
			j := newJob("leaf", `trap 'exit 0' INT; `+serving)
			j.task.Env = map[string]string{"BAIT": bait}
			r := j.start(t, c)
			r.allowed(t, trap)
			r.Restart(t)

			r.allowed(t, `grep -q 'PRIVATE KEY' "$LEAF_KEY_FILE"`)
			r.denied(t, `cat "$BAIT/file"`, "cat local/file", "cat tmp/file")
			equal(t, "the bait", describeTree(t, bait), before)
		})
	}
}

// describeTree changes when anything beneath dir is made, written, moved or given away.
func describeTree(t *testing.T, dir string) string {
	var description strings.Builder
	testkit.Must(t, filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
		var st unix.Stat_t
		err := unix.Lstat(path, &st)
		fmt.Fprintln(&description, path, st.Mode, st.Uid, st.Gid, st.Size, st.Ctim)
		return err
	}))
	return description.String()
}

func TestPluginsTokenIsInNoLogEventOrHandle(t *testing.T) {
	t.Parallel()
	c := shared.Get(t)
	r := newJob("leaf", "env; "+serving).start(t, c)
	state, err := os.ReadFile(filepath.Join(c.Client.DataDir, "client", "state.db"))
	testkit.Must(t, err)
	equal(t, "whether Nomad's state holds the token", bytes.Contains(state, []byte(agentSecret)), false)
	seen := r.Stdout() + c.Client.Log() + c.NomadCLI(t, "alloc", "status", "-json", r.AllocID)
	for line := range strings.Lines(seen) {
		if strings.Contains(line, agentSecret) {
			t.Errorf("a log or an event holds the token: %s", line)
		}
	}
}
