package shim

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/proxy"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/supervisor"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/jsonsock"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// TestMain lets the test binary be a shim or a proxy, and the programs that a shell cannot be.
func TestMain(m *testing.M) {
	if supervisor.IsShim(os.Args) {
		os.Exit(supervisor.Main())
	}
	if proxy.IsProxy(os.Args) {
		os.Exit(proxy.Main())
	}
	if len(os.Args) > 2 && os.Args[1] == "probe" {
		if err := probe(os.Args[2], os.Args[3:]); err != nil {
			fmt.Println(err)
			os.Exit(1)
		}
		syscall.Exit(0) // without the race detector's pause
	}
	os.Exit(m.Run())
}

func probe(action string, args []string) error {
	switch action {
	case "exit":
		return nil
	case "read":
		_, err := os.ReadFile(args[0])
		return err
	case "listen":
		_, err := net.Listen("tcp", args[0])
		return err
	case "connect":
		_, err := net.Dial("unix", args[0])
		return err
	case "allocate":
		mib, _ := strconv.Atoi(args[0])
		if _, err := unix.Mmap(-1, 0, mib<<20, unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_POPULATE); err != nil {
			return err
		}
		fmt.Println("ready")
		return awaitTermination()
	case "unprepared":
		fmt.Println("ready")
		return awaitTermination()
	case "block-signals":
		fmt.Println("ready")
		// A signal mask outlives exec, and Go's handlers do not.
		runtime.LockOSThread()
		if err := unix.PthreadSigmask(unix.SIG_SETMASK, &unix.Sigset_t{Val: [16]uint64{math.MaxUint64}}, nil); err != nil {
			return err
		}
		sleep, err := exec.LookPath("sleep")
		if err != nil {
			return err
		}
		return syscall.Exec(sleep, []string{"sleep", "1000"}, nil)
	case "stop-shim":
		socket, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: args[0]})
		if err != nil {
			return err
		}
		token, _ := os.ReadFile(filepath.Join(filepath.Dir(args[0]), protocol.TokenFile))
		c := jsonsock.New(socket, protocol.MaxMessage)
		var r protocol.Reply
		if err := c.Send(protocol.Request{Version: 1, Token: string(token), Operation: protocol.OpStop}); err != nil {
			return err
		}
		if err := c.Receive(&r); err != nil {
			return err
		}
		return r.Err()
	case "start-limited":
		return probeStartLimited(args)
	case "attach-starved":
		return probeAttachStarved(args[0])
	case "start":
		var spec Spec
		if err := json.NewDecoder(os.Stdin).Decode(&spec); err != nil {
			return err
		}
		fmt.Println("starting")
		if _, err := forkAndStart(context.Background(), args[0], spec); err != nil {
			return err
		}
		fmt.Println("started")
		return awaitTermination()
	}
	return fmt.Errorf("no probe %q", action)
}

func awaitTermination() error {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM)
	<-signals
	return nil
}

// A client that is not root has no namespaces or cgroups, and shares its user
// with its tasks. All of the suite that does not need root must hold there too.
func TestSuitePassesWithoutRoot(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("this run is that one")
	}
	t.Parallel()
	dir, err := os.MkdirTemp("", "leaf-shim-")
	testkit.Must(t, err)
	t.Cleanup(func() { testkit.Must(t, os.RemoveAll(dir)) })
	testkit.Must(t, os.Chmod(dir, 0o755))
	self, err := os.ReadFile("/proc/self/exe")
	testkit.Must(t, err)
	writeFile(t, filepath.Join(dir, "shim.test"), string(self), 0o755)

	cmd := exec.CommandContext(t.Context(), filepath.Join(dir, "shim.test"), "-test.v", "-test.parallel=4")
	cmd.Dir, cmd.Env = dir, []string{"PATH=/usr/bin:/bin"}
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	out, err := cmd.CombinedOutput()
	if err != nil || !strings.Contains(string(out), "--- PASS: TestStopEndsEveryDescendantAndNoOther") {
		t.Fatalf("%v\n%s", err, out)
	}
}
