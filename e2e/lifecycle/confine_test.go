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

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func (r run) allowed(t *testing.T, scripts ...string) {
	t.Helper()
	for _, script := range scripts {
		if output, code := r.exec(t, script); code != 0 {
			t.Errorf("%s: failed with %d: %s", script, code, output)
		}
	}
}

// denied wants the kernel to refuse each script. A missing file is no refusal.
func (r run) denied(t *testing.T, scripts ...string) {
	t.Helper()
	for _, script := range scripts {
		if output, code := r.exec(t, script); code == 0 || !testkit.IsRefusal(output) {
			t.Errorf("%s: ended with %d, want it denied: %s", script, code, output)
		}
	}
}

// hidden wants the task to get nothing from files or directories that hold something on the host.
func (r run) hidden(t *testing.T, paths ...string) {
	t.Helper()
	for _, path := range paths {
		if output, _ := r.exec(t, testkit.Peek(t, path, path)); output != "looked" {
			t.Errorf("the task reads %s: %q", path, output)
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
			r.hidden(t, other.Path("secrets/tls/key.pem"), othersSecrets+"/tls/key.pem", c.Client.DataDir+"/client/secret-id",
				c.Client.ConfigDir+"/1-base.hcl", fmt.Sprintf("/proc/%d/environ", c.Client.PID()))
			r.denied(t, `ln -s /etc/passwd "$NOMAD_ALLOC_DIR/logs/web.stdout.1"`, `ln -s /etc/passwd ../alloc/logs/web.stdout.1`,
				`ln -s /etc/passwd `+r.AllocDir+`/alloc/logs/web.stdout.1`, `cd "$NOMAD_ALLOC_DIR" && mv logs old`,
				"touch /usr/new", "ls /var", "ls /run")
			if os.Geteuid() != 0 {
				r.denied(t, `ln -s /etc/passwd `+othersAlloc+`/logs/web.stdout.1`)
				return
			}
			r.hidden(t, c.Client.StateDir, fmt.Sprintf("/proc/%d/cmdline", c.Client.PID()))
			r.denied(t, "cp /bin/true secrets/ && secrets/true")
			for _, logs := range []string{othersAlloc + "/logs", "alloc/logs"} {
				r.exec(t, "ln -s /etc/passwd "+logs+"/planted")
			}
			r.allowed(t, "touch /tmp/$NOMAD_ALLOC_ID /dev/shm/$NOMAD_ALLOC_ID")
			for _, path := range []string{r.AllocDir + "/alloc/logs/planted", "/tmp/" + r.AllocID, "/dev/shm/" + r.AllocID} {
				if os.Remove(path) == nil {
					t.Errorf("the task made the host's %s", path)
				}
			}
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
	otherUser := "allow_users"
	if os.Geteuid() != 0 {
		otherUser = "remove user from the task"
	}
	for want, change := range map[string]func(job){
		"unveil_paths": func(j job) { j.task.Config["command"] = tool },
		"work_dir":     func(j job) { j.task.Config["work_dir"] = "/no/such/dir" },
		otherUser:      func(j job) { j.task.User = "daemon" },
		"not an absolute path": func(j job) {
			j.group.Volumes = map[string]*nomad.VolumeRequest{"files": {Name: "files", Type: "host", Source: "files"}}
			j.task.VolumeMounts = []*nomad.VolumeMount{{Volume: new("files"), Destination: new("files")}}
		},
	} {
		t.Run(want, func(t *testing.T) {
			t.Parallel()
			j := newJob("leaf", serving)
			j.group.RestartPolicy.Attempts = new(1)
			change(j)
			r := j.submit(t, c)
			state := r.WaitDead(t)
			equal(t, "whether the task failed", state.Failed, true)
			equal(t, "restarts", state.Restarts, 0)
			r.WaitEvent(t, want)
		})
	}
	j := newJob("leaf", "")
	j.task.Config["command"], j.task.Config["unveil"] = tool, []string{"rx:" + filepath.Dir(tool)}
	j.submit(t, c).WaitLog(t, "hello", 1)
}

func TestErrorIsTheSameWhetherAClosedPathExistsOrNot(t *testing.T) {
	testkit.NeedRoot(t, "to run a task as another user")
	t.Parallel()
	c := shared.Get(t)
	closed := filepath.Dir(c.WriteFile(t, "closed/present", "#!/bin/sh\n"))
	testkit.Must(t, os.Chmod(closed, 0o700))
	errorFor := func(name string) string {
		j := newJob("leaf", "")
		j.task.Config["command"], j.task.User = closed+"/"+name, "nobody"
		return strings.ReplaceAll(j.submit(t, c).WaitEvent(t, nomad.TaskDriverFailure).DisplayMessage, name, "NAME")
	}
	equal(t, "the error for a program that exists", errorFor("present"), errorFor("absent"))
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
			r.hidden(t, bait+"/file")
			for _, link := range []string{"local/file", "tmp/file"} {
				if name == "directories" {
					output, _ := r.exec(t, testkit.Peek(t, r.Path(link), link))
					equal(t, "what "+link+" shows", output, "looked")
				}
			}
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
