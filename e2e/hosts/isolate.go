package hosts

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
)

// The interface that Isolate gives a process, for Nomad's client to use.
const (
	Interface = "public"
	Address   = "10.30.0.1"
)

const isolatedVariable = "LEAF_E2E_ISOLATED"

// Isolate runs this program again in a network namespace of its own, and returns only
// there. Nomad's bridge and firewall rules then never touch this machine's. It does
// nothing unless the caller is root.
func Isolate() {
	if os.Geteuid() != 0 {
		return
	}
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Env, cmd.Stdin = append(os.Environ(), isolatedVariable+"=1"), os.Stdin
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Pdeathsig: syscall.SIGKILL}
	inside := os.Getenv(isolatedVariable) != ""
	if inside {
		// Nomad's bridge gets a fixed address, or it would change with each allocation.
		cmd = exec.Command("ip", "-batch", "-")
		cmd.Stdin = strings.NewReader(strings.Join([]string{
			"link set lo up", "link add " + Interface + " up type veth peer name far", "link set far up",
			"address add " + Address + "/24 dev " + Interface, "link add nomad address 02:00:00:00:00:01 type bridge", "",
		}, "\n"))
	}
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	switch err := cmd.Run(); {
	case err == nil && inside:
	case err == nil:
		os.Exit(0)
	default:
		if _, reported := errors.AsType[*exec.ExitError](err); !reported {
			fmt.Fprintln(os.Stderr, "make a network namespace:", err)
		}
		os.Exit(1)
	}
}
