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

// Leases is where CNI notes the address of each allocation in bridge mode.
const Leases = "/var/run/cni"

const isolatedVariable = "LEAF_E2E_ISOLATED"

// Isolate runs this program again in network and mount namespaces of its own, and
// returns only there. Nomad's bridge, firewall rules and CNI files then never touch
// this machine's. It does nothing unless the caller is root.
func Isolate() {
	if os.Geteuid() != 0 {
		return
	}
	var err error
	if os.Getenv(isolatedVariable) != "" {
		if err = furnish(); err == nil {
			return
		}
	} else {
		cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
		cmd.Env, cmd.Stdin, cmd.Stdout, cmd.Stderr = append(os.Environ(), isolatedVariable+"=1"), os.Stdin, os.Stdout, os.Stderr
		cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWNS, Pdeathsig: syscall.SIGKILL}
		if err = cmd.Run(); cmd.ProcessState != nil {
			os.Exit(cmd.ProcessState.ExitCode())
		}
	}
	fmt.Fprintln(os.Stderr, "make namespaces for the tests:", err)
	os.Exit(1)
}

func furnish() error {
	for _, dir := range []string{Leases, "/var/lib/cni", "/var/run/netns"} {
		if err := errors.Join(os.MkdirAll(dir, 0o755), syscall.Mount("tmpfs", dir, "tmpfs", 0, "mode=0755"), syscall.Mount("", dir, "", syscall.MS_SHARED, "")); err != nil {
			return err
		}
	}
	cmd := exec.Command("ip", "-batch", "-")
	// Nomad's bridge gets a fixed address, or that would change with each allocation.
	cmd.Stderr, cmd.Stdin = os.Stderr, strings.NewReader(fmt.Sprintf(`link set lo up
		link add %[1]s up type veth peer name far
		link set far up
		address add %[2]s/24 dev %[1]s
		link add nomad address 02:00:00:00:00:01 type bridge
`, Interface, Address))
	return cmd.Run()
}
