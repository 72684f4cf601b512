package lifecycle_test

import (
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"
	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// parityCase is one job, and what its user does and sees. Both drivers must
// show the same, and that must hold each text in want.
type parityCase struct {
	name   string
	script string
	change func(job)
	// act runs once the script has printed "ready". Without it the job runs to its end.
	act  func(*testing.T, run) string
	want []string
	// since is the first release of Nomad 1 that has the feature.
	since int
	root  bool
}

func stop(t *testing.T, r run) string {
	r.job.Stop(t)
	return fmt.Sprint("processes left: ", len(r.processes()))
}

func TestCoreSameAsRawExec(t *testing.T) {
	compareDrivers(t, []parityCase{
		{
			name: "logs and exit code", script: `echo out; echo err >&2; exit 3`,
			want: []string{"code=3 signal=0", `stdout="out\n" stderr="err\n"`, "failed=true"},
		},
		{
			name: "default stop signal", script: `trap 'echo interrupted; exit 0' INT; ` + serving, act: stop,
			want: []string{"interrupted", "code=0 signal=0", "Killing Terminated Killed"},
		},
		{
			name: "signal, exec and restart", script: `trap 'echo hup' HUP; trap 'exit 0' INT; ` + serving,
			act: func(t *testing.T, r run) string {
				r.signal(t, "SIGHUP")
				r.WaitLog(t, "hup", 1)
				r.Restart(t)
				r.WaitLog(t, "ready", 2)
				output, code := r.exec(t, `echo "$NOMAD_TASK_NAME"; echo err >&2; exit 7`)
				return fmt.Sprintf("exec=%q,%d", output, code)
			},
			want: []string{`"ready\nhup\nready\n"`, `exec="web\nerr",7`, "restarts=1"},
		},
	})
}

func TestSameAsRawExec(t *testing.T) {
	compareDrivers(t, slices.Concat(startCases(), stopCases(), runningCases()))
}

func startCases() []parityCase {
	return []parityCase{
		{
			name: "arguments and environment",
			change: func(j job) {
				j.task.Env = map[string]string{"ODD": "a=b 'c'", "HOME": "/the/jobs"}
				j.task.Config["command"] = "sh"
				j.task.Config["args"] = []string{"-c", `printf '[%s]' "$@" "$ODD" "$HOME"; cat`, "sh", "", "a b", "$(id); *", "${NOMAD_TASK_NAME}"}
			},
			want: []string{"[][a b][$(id); *][web][a=b 'c'][/the/jobs]", "code=0", "failed=false"},
		},
		{
			name: "program from a template",
			change: func(j job) {
				j.task.Templates = []*nomad.Template{{DestPath: new("local/run.sh"), EmbeddedTmpl: new("#!/bin/sh\necho ran\n")}}
				j.task.Config["command"] = "local/run.sh"
			},
			want: []string{"ran", "code=0"},
		},
		{
			name: "order of the lookup", want: []string{`"local\n"`},
			change: func(j job) {
				for path, says := range map[string]string{"local/true": "local", "true": "top"} {
					j.task.Templates = append(j.task.Templates, &nomad.Template{DestPath: &path, EmbeddedTmpl: new("#!/bin/sh\necho " + says + "\n")})
				}
				j.task.Config["command"] = "true"
			},
		},
		{
			name: "relative path to the shared directory", want: []string{`"shared\n"`, "code=0"},
			change: func(j job) {
				j.task.Templates = []*nomad.Template{{DestPath: new("../alloc/shared.conf"), EmbeddedTmpl: new("shared\n")}}
				j.task.Config["command"], j.task.Config["args"] = "/bin/cat", []string{"../alloc/shared.conf"}
			},
		},
		{
			name: "work_dir", script: "pwd", since: 9, change: func(j job) { j.task.Config["work_dir"] = "/usr/share" },
			want: []string{`"/usr/share\n"`},
		},
		{
			// raw_exec cannot take this user into the task's directory, beneath a closed data_dir.
			name: "user", script: `id -un; id -gn`, root: true, since: 9,
			change: func(j job) { j.task.User, j.task.Config["work_dir"] = "nobody", "/" },
			want:   []string{`"nobody\n`},
		},
		{name: "much output", script: "seq 200000", want: []string{"1288895 bytes"}},
		{name: "death by signal", script: "kill -TERM $$", want: []string{"code=143 signal=15"}},
		{
			name: "restart block", script: "echo try; exit 1", change: func(j job) { j.group.RestartPolicy.Attempts = new(1) },
			want: []string{`"try\ntry\n"`, "restarts=1", "failed=true"},
		},
		{
			name: "missing program", change: func(j job) { j.task.Config["command"] = "/no/such/program" },
			want: []string{"Driver Failure Not Restarting", "failed=true"},
		},
		{
			name: "system job", script: `trap 'exit 0' INT; ` + serving, act: stop,
			change: func(j job) { j.Type, j.group.ReschedulePolicy = new("system"), nil },
			want:   []string{"code=0", "failed=false"},
		},
	}
}

func stopCases() []parityCase {
	return []parityCase{
		{
			name: "kill_signal", script: `trap 'echo usr2; exit 5' USR2; ` + serving, act: stop,
			change: func(j job) { j.task.KillSignal = "SIGUSR2" },
			want:   []string{"usr2", "code=5"},
		},
		{
			name: "kill_timeout", script: `trap 'echo refused' INT; ` + serving, act: stop,
			change: func(j job) { j.task.KillTimeout = new(2 * time.Second) },
			want:   []string{"refused", "code=137 signal=9 oom=false"},
		},
		{
			name: "signal without a name", script: "echo ready; exec sleep 1000",
			act: func(t *testing.T, r run) string {
				r.c.NomadCLI(t, "alloc", "signal", r.AllocID)
				r.WaitDead(t)
				return ""
			},
			want: []string{"code=137 signal=9"},
		},
	}
}

func runningCases() []parityCase {
	return []parityCase{
		{name: "terminal", script: serving, act: useTerminal, want: []string{"hello world", "24 80", "50 132", "exit 4"}},
		{
			name: "exec with input", script: serving, want: []string{"FROM STDIN"},
			act: func(t *testing.T, r run) string {
				cmd := r.c.NomadCommand(t, "alloc", "exec", "-t=false", r.AllocID, "tr", "a-z", "A-Z")
				cmd.Stdin = strings.NewReader("from stdin")
				output, err := cmd.Output()
				testkit.Must(t, err)
				return string(output) + r.c.NomadCLI(t, "alloc", "logs", r.AllocID)
			},
		},
		{name: "exec whose caller is killed", script: serving, since: 11, act: killCaller, want: []string{"the session outlived its caller"}},
		{
			// Older releases of raw_exec start a session in the root directory.
			name: "exec's directory", script: serving, since: 11, want: []string{"local,0"},
			act: func(t *testing.T, r run) string {
				output, code := r.exec(t, "ls -d local")
				return fmt.Sprint(output, ",", code)
			},
		},
		{
			name: "script check", script: serving, want: []string{`warning "checked web\ncomplaint\n"`},
			change: func(j job) {
				j.task.Services = []*nomad.Service{{Name: strings.ReplaceAll(*j.ID, "_", "-"), Checks: []nomad.ServiceCheck{{
					Type: "script", Command: "/bin/sh", Args: []string{"-c", `echo "checked $NOMAD_TASK_NAME"; echo complaint >&2; exit 1`},
					Interval: time.Second, Timeout: 30 * time.Second,
				}}}}
			},
			act: func(t *testing.T, r run) (seen string) {
				cluster.Until(t, "the check's result", func() bool {
					checks, _, err := r.c.Consul.Health().Checks(strings.ReplaceAll(r.job.ID, "_", "-"), nil)
					testkit.Must(t, err)
					if len(checks) == 1 && strings.Contains(checks[0].Output, "checked") {
						seen = fmt.Sprintf("%s %q", checks[0].Status, checks[0].Output)
					}
					return seen != ""
				})
				return seen
			},
		},
		{
			name: "template change script", script: serving, since: 4, want: []string{"second"},
			change: func(j job) {
				j.task.Templates = []*nomad.Template{{
					DestPath: new("local/value"), EmbeddedTmpl: new(`{{ keyOrDefault "` + *j.ID + `" "first" }}`),
					Splay: new(time.Duration(0)), ChangeMode: new("script"),
					Wait: &nomad.WaitConfig{Min: new(time.Millisecond), Max: new(time.Second)},
					ChangeScript: &nomad.ChangeScript{
						Command: new("/bin/sh"), Args: []string{"-c", "cat local/value >local/seen"}, Timeout: new(30 * time.Second),
					},
				}}
			},
			act: func(t *testing.T, r run) string {
				_, err := r.c.Consul.KV().Put(&consul.KVPair{Key: r.job.ID, Value: []byte("second")}, nil)
				testkit.Must(t, err)
				r.WaitEvent(t, "successfully ran script")
				return r.ReadFile(t, "local/seen")
			},
		},
	}
}

func compareDrivers(t *testing.T, cases []parityCase) {
	t.Parallel()
	c := shared.Get(t)
	for _, pc := range cases {
		t.Run(pc.name, func(t *testing.T) {
			t.Parallel()
			if !c.Client.Version.AtLeast(1, pc.since) {
				t.Skipf("Nomad has this from 1.%d on", pc.since)
			}
			if pc.root {
				testkit.NeedRoot(t, "to run a task as another user")
			}
			raw, leaf := pc.observe(t, c, "raw_exec"), pc.observe(t, c, "leaf")
			// At a stop, raw_exec can kill its executor before it has read the exit, and
			// then reports -1. Such a run is no reference.
			for tries := 1; tries < 5 && strings.Contains(raw, " code=-1 "); tries++ {
				raw = pc.observe(t, c, "raw_exec")
			}
			if leaf != raw {
				t.Errorf("the drivers differ:\nraw_exec: %s\nleaf:     %s", raw, leaf)
			}
			for _, text := range pc.want {
				if !strings.Contains(leaf, text) {
					t.Errorf("want %q in: %s", text, leaf)
				}
			}
		})
	}
}

// observe returns all that the user sees of the case under one driver.
func (pc parityCase) observe(t *testing.T, c *cluster.Cluster, driver string) string {
	j := newJob(driver, pc.script)
	if pc.change != nil {
		pc.change(j)
	}
	var r run
	var acted string
	if pc.act == nil {
		r = j.submit(t, c)
		r.WaitDead(t)
	} else {
		r = j.start(t, c)
		acted = pc.act(t, r)
	}
	state := r.State(t)
	var events []string
	for _, event := range state.Events {
		// Driver messages are each driver's own, and Nomad sends the last in its own time.
		if event.Type != nomad.TaskDriverMessage && event.Type != "Alloc Unhealthy" {
			events = append(events, event.Type)
		}
	}
	stdout := r.Stdout()
	if len(stdout) > 1000 {
		stdout = fmt.Sprintf("%d bytes", len(stdout))
	}
	return fmt.Sprintf("%s failed=%t restarts=%d %s events=%v stdout=%q stderr=%q %s",
		state.State, state.Failed, state.Restarts, r.ending(t), events, stdout, r.Stderr(), acted)
}

// Nomad does not tell a driver that the caller of a session has gone.
func killCaller(t *testing.T, r run) string {
	caller := r.c.NomadCommand(t, "alloc", "exec", "-t=false", r.AllocID, "/bin/sh", "-c",
		`echo yes >local/began; until [ -e local/go ]; do sleep 0.1; done; sleep 2; echo 'the session outlived its caller' >local/after`)
	testkit.Must(t, caller.Start())
	r.ReadFile(t, "local/began")
	testkit.Must(t, caller.Process.Kill())
	_ = caller.Wait()
	testkit.Must(t, os.WriteFile(r.Path("local/go"), nil, 0o644))
	return r.ReadFile(t, "local/after")
}

func useTerminal(t *testing.T, r run) string {
	const script = `stty -echo; trap 'exit 4' INT; echo asking; read name; echo "hello $name"
		for size in '24 80' '50 132'; do until [ "$(stty size)" = "$size" ]; do sleep 0.05; done; echo "$size"; done; ` + idle
	var display screen
	keys, typing := io.Pipe()
	defer typing.Close()
	sizes, ended := make(chan nomad.TerminalSize, 2), make(chan string, 1)
	alloc := r.Alloc(t)
	go func() {
		code, err := r.c.Nomad.Allocations().Exec(t.Context(), alloc, r.Name, true, []string{"/bin/sh", "-c", script}, keys, &display, &display, sizes, nil)
		ended <- fmt.Sprint("exit ", code, " ", err)
	}()
	await := func(text string) {
		cluster.Until(t, text+" on the terminal", func() bool { return strings.Contains(display.String(), text) })
	}
	await("asking")
	sizes <- nomad.TerminalSize{Height: 24, Width: 80}
	_, _ = io.WriteString(typing, "world\r")
	await("24 80")
	sizes <- nomad.TerminalSize{Height: 50, Width: 132}
	await("50 132")
	_, _ = io.WriteString(typing, "\x03")
	cluster.Until(t, "Ctrl-C to end the session", func() bool { return len(ended) > 0 })
	return display.String() + <-ended
}

type screen struct {
	mu   sync.Mutex
	text strings.Builder
}

func (s *screen) Write(data []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.Write(data)
}

func (s *screen) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.String()
}
