// Package vm runs a command as root in a throw-away Linux guest under qemu, for
// tests that need another cgroup version or architecture, or that must not
// touch the host's cgroups and firewall.
//
// The guest has no network device. It sees the host's files read-only, beneath
// a layer in memory that takes its writes. Its kernel comes from Debian's
// packages, which are downloaded once into the user's cache.
package vm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
)

// insideVariable is set in the environment of a guest's command.
const insideVariable = "LEAF_GUEST"

// Disk is an ext4 file system in a guest, for root.
const Disk = "/disk"

// Inside reports whether this process runs in a guest.
func Inside() bool { return os.Getenv(insideVariable) != "" }

// Guest describes a machine. The zero value has the host's architecture, pure
// cgroup v2 and 1 GiB of memory.
type Guest struct {
	// Arch is "amd64" or "arm64". A guest of another architecture than the
	// host's has BusyBox and Packages for programs, and of the host's files sees
	// only the command and the Go module around the working directory.
	Arch     string
	CgroupV1 bool
	MemoryMB int
	// Packages are Debian packages to unpack over the guest's root, without
	// their dependencies. Nothing is installed on the host.
	Packages []string
	// Env adds to PATH and HOME, as name=value.
	Env []string
	// Output takes the guest's console, which is the command's output and error.
	Output io.Writer
}

// Run boots the guest, runs argv in the caller's working directory, and returns
// its exit code. An error means that the command did not get to finish.
func (g Guest) Run(ctx context.Context, argv ...string) (code int, err error) {
	if len(argv) == 0 {
		return 0, errors.New("no command for the guest")
	}
	g.Arch = cmp.Or(g.Arch, runtime.GOARCH)
	machine, ok := machineFor(g.Arch)
	if !ok {
		return 0, fmt.Errorf("no guest for architecture %q: use amd64 or arm64", g.Arch)
	}
	if _, err := exec.LookPath(machine.qemu); err != nil {
		return 0, fmt.Errorf("install Debian's %s: %w", machine.qemuPackage, err)
	}
	exchange, err := os.MkdirTemp("", "leaf-vm-")
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(exchange)) }()
	kernel, err := g.prepare(ctx, exchange, argv)
	if err != nil {
		return 0, err
	}
	qemu := exec.CommandContext(ctx, machine.qemu, g.qemuArguments(machine, kernel, exchange)...)
	qemu.Stdout, qemu.Stderr = g.Output, g.Output
	qemu.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	runtime.LockOSThread() // Pdeathsig follows the thread
	defer runtime.UnlockOSThread()
	if err := qemu.Run(); err != nil {
		return 0, fmt.Errorf("run %s: %w", machine.qemu, errors.Join(err, ctx.Err()))
	}
	result, err := os.ReadFile(filepath.Join(exchange, "code"))
	if err != nil {
		return 0, errors.New("the guest stopped before its command ended; its console may say why")
	}
	return strconv.Atoi(strings.TrimSpace(string(result)))
}

type machine struct {
	qemu, qemuPackage, console string
	arguments                  []string
}

func machineFor(arch string) (machine, bool) {
	m, ok := map[string]machine{
		"amd64": {"qemu-system-x86_64", "qemu-system-x86", "ttyS0", nil},
		"arm64": {"qemu-system-aarch64", "qemu-system-arm", "ttyAMA0", []string{"-M", "virt", "-cpu", "cortex-a72"}},
	}[arch]
	return m, ok
}

func (g Guest) qemuArguments(m machine, kernel, exchange string) []string {
	// Nested KVM can open and then hang, so it is used only on request.
	accelerator := "tcg"
	if g.Arch == runtime.GOARCH {
		accelerator = cmp.Or(os.Getenv("LEAF_VM_ACCEL"), accelerator)
	}
	// The kernel patches its own code whenever a v1 cgroup is frozen or thawed. With a thread for each
	// CPU, qemu 7.2 can keep the breakpoint that is part of such a patch, and then the guest spins for ever.
	if accelerator == "tcg" && g.CgroupV1 {
		accelerator += ",thread=single"
	}
	return append(m.arguments,
		"-accel", accelerator, "-smp", "2", "-m", strconv.Itoa(cmp.Or(g.MemoryMB, 1024)),
		"-nic", "none", "-nodefaults", "-display", "none", "-serial", "stdio", "-no-reboot",
		"-kernel", kernel, "-initrd", filepath.Join(exchange, "initrd"),
		"-append", "console="+m.console+" quiet loglevel=0 panic=-1 mitigations=off",
		"-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
		"-virtfs", "local,path="+strings.ReplaceAll(exchange, ",", ",,")+",mount_tag=exchange,security_model=none",
	)
}
