package shim

import (
	"bufio"
	"embed"
	"encoding/json"
	"errors"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/jsonsock"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// Shims of version 1 are running somewhere, so these files never change. Line n
// of replies.jsonl holds the answers to line n of requests.jsonl.
//
//go:embed testdata/v1
var version1 embed.FS

func fixture(t *testing.T, name string) []string {
	t.Helper()
	data, err := version1.ReadFile("testdata/v1/" + name)
	testkit.Must(t, err)
	return strings.Split(strings.TrimSpace(string(data)), "\n")
}

// sendRaw sends a line that is not made by the code under test.
func sendRaw(t *testing.T, k *task, line string, fds ...int) *bufio.Scanner {
	t.Helper()
	c, token, err := protocol.Dir(k.dir).Dial()
	testkit.Must(t, err)
	t.Cleanup(func() { _ = c.Close() })
	testkit.Must(t, c.SetDeadline(time.Now().Add(deadline)))
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	_, _, err = c.WriteMsgUnix([]byte(strings.Replace(line, "TOKEN", token, 1)+"\n"), rights, nil)
	testkit.Must(t, err)
	t.Cleanup(func() { jsonsock.CloseFiles(c.TakeFiles()...) })
	return bufio.NewScanner(c)
}

func TestShimAnswersAVersion1Plugin(t *testing.T) {
	t.Parallel()
	k := newTask(t, "exec sleep 1000")
	k.start()
	requests, replies := fixture(t, "requests.jsonl"), fixture(t, "replies.jsonl")
	times := regexp.MustCompile(`"at":"[^"]+"`)
	last := len(requests) - 1
	waiting := sendRaw(t, k, requests[last])
	for i, line := range requests {
		answers := waiting
		if i != last {
			r, w, err := os.Pipe()
			testkit.Must(t, err)
			answers = sendRaw(t, k, line, int(r.Fd()), int(w.Fd()), int(w.Fd()))
			jsonsock.CloseFiles(r, w)
		}
		var got []string
		for range 1 + strings.Count(replies[i], "} {") {
			answers.Scan()
			got = append(got, times.ReplaceAllString(answers.Text(), `"at":"2026-01-02T03:04:05Z"`))
		}
		equal(t, "the answer to "+line, strings.Join(got, " "), replies[i])
	}
}

func TestPluginDrivesAVersion1Shim(t *testing.T) {
	t.Parallel()
	dir := protocol.Dir(t.TempDir())
	writeFile(t, string(dir)+"/token", "TOKEN", 0o600)
	listener, err := dir.Listen()
	testkit.Must(t, err)
	defer listener.Close()
	_, err = os.Stat(string(dir) + "/shim.sock")
	testkit.Must(t, err)
	answers := map[string]string{}
	for i, line := range fixture(t, "requests.jsonl") {
		answers[line] = strings.ReplaceAll(fixture(t, "replies.jsonl")[i], "} {", "}\n{") + "\n"
	}
	stopped := make(chan struct{})
	go func() {
		for {
			c, err := listener.AcceptUnix()
			if err != nil {
				return
			}
			go func() {
				defer c.Close()
				line, _ := bufio.NewReader(c).ReadString('\n')
				answer, known := answers[strings.TrimSpace(line)]
				var rights []byte
				switch {
				case !known:
					answer = `{"error":"not a request of version 1"}` + "\n"
					t.Errorf("version 1 has no request %s", line)
				case strings.Contains(line, `"wait"`):
					<-stopped
				case strings.Contains(line, `"stop"`):
					defer close(stopped)
				case strings.Contains(line, `"tty"`):
					null, _ := os.Open(os.DevNull)
					defer null.Close()
					rights = unix.UnixRights(int(null.Fd()))
				}
				_, _, _ = c.WriteMsgUnix([]byte(answer), rights, nil)
			}()
		}
	}()

	// No process has this number, so nothing can be signalled.
	p := follow(dir, Ref{Protocol: 1, PID: 1 << 30})
	defer p.Detach()
	ctx := bounded(t)
	equal(t, "Notify's error", p.Notify(ctx, unix.SIGHUP), wait.ErrNotReady)
	testkit.Must(t, p.Signal(ctx, unix.SIGWINCH))
	exit, err := p.Exec(ctx, Session{Command: []string{"sh", "-c", "exit 6"}})
	testkit.Must(t, err)
	equal(t, "the session's exit code", exit.Code, 6)
	size := make(chan TerminalSize, 1)
	size <- TerminalSize{Height: 24, Width: 80}
	_, err = p.Exec(ctx, Session{Command: []string{"sh", "-c", "stty size | grep -q '24 80'"}, TTY: true, Resize: size})
	testkit.Must(t, err)
	testkit.Must(t, p.Restart(ctx, unix.SIGTERM, 10*time.Second))
	testkit.Must(t, p.Stop(ctx, unix.SIGKILL, 5*time.Second))
	equal(t, "signal", waitExit(t, p).Signal, 9)
}

func TestStoredFormatsOfVersion1(t *testing.T) {
	for name, want := range map[string]any{
		protocol.RefFile: &Ref{
			Protocol: 1, BootID: "6f1c0a52-7d0e-4b1c-9a55-0c3d1f2e4a6b", PID: 4242, StartTime: 987654,
			Cgroup: cgroup.Group{Unified: "/u", Freezer: "/f", Memory: "/m", CPU: "/c", CPUSet: "/s", Ours: []string{"/u"}},
		},
		protocol.ExitFile: &protocol.StoredExit{Version: 1, Exit: &Exit{
			Code: 137, Signal: 9, OOMKilled: true, At: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC), Failure: "why",
		}},
	} {
		written, err := json.Marshal(want)
		testkit.Must(t, err)
		if diff := cmp.Diff(fixture(t, name)[0], string(written)); diff != "" {
			t.Errorf("%s (-version 1 +now):\n%s", name, diff)
		}
	}
	equal(t, "a not_running reply", errors.Is(protocol.Reply{Code: "not_running"}.Err(), ErrNotRunning), true)
}

func TestShimSurvivesRequestsThatItCannotServe(t *testing.T) {
	t.Parallel()
	k := newTask(t, idle)
	p := k.start()
	for line, want := range map[string]string{
		`{"version":1,"token":"TOKEN","op":"signal","signal":28,"added_later":true}`: `{}`,
		`{"version":1,"token":"TOKEN","op":"added-later"}`:                           "does not know",
		`{"version":3,"token":"TOKEN","op":"stop"}`:                                  "versions up to 2",
		`{"version":2,"token":"TOKEN","op":"configure_proxy"}`:                       "needs a task with a proxy",
		`{"version":1,"token":"guess","op":"stop"}`:                                  "wrong token",
		`{"version":1,"op":"stop"}`:                                                  "wrong token",
		`{"version":1,"token":"TOKEN","op":"exec","command":["true"]}`:               "descriptors",
		`{"version":1,"token":"TOKEN","op":"signal","signal":999}`:                   "invalid argument",
		`not JSON`: "error",
	} {
		answers := sendRaw(t, k, line)
		if answers.Scan(); !strings.Contains(answers.Text(), want) {
			t.Errorf("%s was answered with %q, want %q", line, answers.Text(), want)
		}
	}
	allowed(t, p, "true")
}
