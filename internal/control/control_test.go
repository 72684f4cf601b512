package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/version"
)

const pingDirVariable = "LEAF_TEST_PING_DIR"

func TestMain(m *testing.M) {
	if dir := os.Getenv(pingDirVariable); dir != "" {
		_, err := Inspect(context.Background(), dir)
		fmt.Print(err)
		return
	}
	goleak.VerifyTestMain(m)
}

type renewFunc func(ctx context.Context, allocID, task string) (string, error)

func (f renewFunc) Renew(ctx context.Context, allocID, task string) (string, error) {
	return f(ctx, allocID, task)
}

func answering(message string) Renewer {
	return renewFunc(func(context.Context, string, string) (string, error) { return message, nil })
}

// serve returns once the socket in dir is this server's.
func serve(t *testing.T, dir string, r Renewer) (stop func()) {
	t.Helper()
	path := filepath.Join(dir, socketName)
	before, _ := os.Lstat(path)
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	wg.Go(func() {
		if err := Serve(ctx, dir, r); err != nil {
			t.Error(err)
		}
	})
	stop = func() { cancel(); wg.Wait() }
	t.Cleanup(stop)
	for deadline := time.Now().Add(30 * time.Second); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if now, err := os.Lstat(path); err == nil && (before == nil || !os.SameFile(before, now)) {
			return stop
		}
	}
	t.Fatal("no new socket appeared")
	return nil
}

func wantAnswer(t *testing.T, dir, want string) {
	t.Helper()
	if got, err := Renew(t.Context(), dir, "a", "t"); got != want || err != nil {
		t.Errorf("Renew = %q, %v; want %q", got, err, want)
	}
}

func TestRenewCarriesNamesMessagesAndErrors(t *testing.T) {
	dir := t.TempDir()
	serve(t, dir, renewFunc(func(_ context.Context, allocID, task string) (string, error) {
		if task == "bad" {
			return "", errors.New("denied")
		}
		return allocID + "/" + task, nil
	}))
	if got, err := Renew(t.Context(), dir, "id", "we\"b\n"); got != "id/we\"b\n" || err != nil {
		t.Errorf("Renew = %q, %v", got, err)
	}
	if _, err := Renew(t.Context(), dir, "id", "bad"); err == nil || err.Error() != "denied" {
		t.Errorf("error = %v, want the renewer's", err)
	}
	if got, err := Inspect(t.Context(), dir); got.Build != version.String() || err != nil {
		t.Errorf("Inspect = %q, %v", got.Build, err)
	}
	// The first release's commands ping without asking for a report.
	if got, err := call(t.Context(), dir, request{Version: 1, Operation: opPing}); got.Build != version.String() || err != nil {
		t.Errorf("ping = %q, %v", got.Build, err)
	}
}

func TestStaleSocketReadsAsNotRunningAndIsReplaced(t *testing.T) {
	dir := t.TempDir()
	wantNotRunning := func(dir string) {
		t.Helper()
		if _, err := Inspect(t.Context(), dir); !errors.Is(err, ErrNotRunning) {
			t.Errorf("Inspect: %v, want ErrNotRunning", err)
		}
	}
	wantNotRunning(filepath.Join(dir, "missing"))
	wantNotRunning(dir)
	serve(t, dir, answering("first"))()
	wantNotRunning(dir)
	serve(t, dir, answering("second"))
	wantAnswer(t, dir, "second")
}

func TestNewestPluginOwnsTheSocket(t *testing.T) {
	dir := t.TempDir()
	stopOld := serve(t, dir, answering("old"))
	serve(t, dir, answering("new"))
	wantAnswer(t, dir, "new")
	stopOld()
	wantAnswer(t, dir, "new")
}

func TestStateDirMayBeLongerThanASocketPath(t *testing.T) {
	dir := filepath.Join(t.TempDir(), strings.Repeat("d", 200))
	if err := os.Mkdir(dir, 0o700); err != nil {
		t.Fatal(err)
	}
	serve(t, dir, answering("ok"))
	wantAnswer(t, dir, "ok")
}

func TestGivingUpCancelsTheRenewal(t *testing.T) {
	dir := t.TempDir()
	ctx, giveUp := context.WithCancel(t.Context())
	cancelled := make(chan struct{})
	serve(t, dir, renewFunc(func(ctx context.Context, _, _ string) (string, error) {
		giveUp()
		<-ctx.Done()
		close(cancelled)
		return "", ctx.Err()
	}))
	if _, err := Renew(ctx, dir, "a", "t"); !errors.Is(err, context.Canceled) {
		t.Errorf("Renew: %v, want it cancelled", err)
	}
	select {
	case <-cancelled:
	case <-time.After(30 * time.Second):
		t.Error("the renewer is still waiting")
	}
}

func TestBadRequestsAreAnsweredAndHarmNoOthers(t *testing.T) {
	dir := t.TempDir()
	serve(t, dir, answering("ok"))
	connect := func() net.Conn {
		conn, err := dial(dir)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = conn.Close() })
		return conn
	}
	connect() // stays silent
	for sent, want := range map[string]string{
		`{"version":2,"operation":"renew"}`:                "restart the Nomad client",
		`{"version":1,"operation":"revoke"}`:               "restart the Nomad client",
		"GET / HTTP/1.1\r\n":                               "read the request",
		`{"task":"` + strings.Repeat("x", maxRequestBytes): "read the request",
	} {
		conn := connect()
		if _, err := conn.Write([]byte(sent)); err != nil {
			t.Fatal(err)
		}
		var answer reply
		if err := json.NewDecoder(conn).Decode(&answer); err != nil || !strings.Contains(answer.Error, want) {
			t.Errorf("reply to %.40q = %+v, %v; want an error with %q", sent, answer, err, want)
		}
	}
	wantAnswer(t, dir, "ok")
}

// Commands and plugins of different releases meet during an upgrade.
func TestVersion1StaysAsItIs(t *testing.T) {
	dir := t.TempDir()
	serve(t, dir, renewFunc(func(_ context.Context, allocID, task string) (string, error) { return allocID + "/" + task, nil }))
	conn, err := dial(dir)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	fmt.Fprintln(conn, `{"version":1,"operation":"renew","alloc_id":"a","task":"t","added_later":true}`)
	got, err := io.ReadAll(conn)
	if want := `{"version":1,"build":"` + version.String() + `","message":"a/t"}` + "\n"; string(got) != want || err != nil {
		t.Errorf("got %s, %v; want %s", got, err, want)
	}
}

func TestOtherUsersAreRefused(t *testing.T) {
	testkit.NeedRoot(t, "to act as another user")
	dir := t.TempDir()
	serve(t, dir, answering("ok"))
	loosen := func(path string) {
		if err := os.Chmod(path, 0o777); err != nil {
			t.Fatal(err)
		}
	}
	wantRefusal := func(want string) {
		t.Helper()
		cmd := exec.CommandContext(t.Context(), "/proc/self/exe")
		cmd.Env = []string{pingDirVariable + "=" + dir}
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		if out, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(out), want) {
			t.Errorf("another user's Ping: %s, %v; want %q", out, err, want)
		}
	}
	loosen(filepath.Dir(dir))
	loosen(dir)
	wantRefusal("connect: permission denied")
	loosen(filepath.Join(dir, socketName))
	wantRefusal("user 65534 may not control the plugin")
}
