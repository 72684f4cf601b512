package rlimit

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// Start calls fork, which must start a process with attr, and gives that process
// the limits before its first instruction. Call it on a locked thread.
//
// A child inherits its limits, but the caller could not live within a task's own,
// nor raise its hard limits again. So the child asks to be traced, which stops it
// at the end of its exec, and we release it once its limits are set.
func Start(limits []Limit, attr *syscall.SysProcAttr, fork func() (int, error)) (int, error) {
	if len(limits) == 0 {
		return fork()
	}
	attr.Ptrace = true
	restore := raiseStack(limits)
	pid, err := fork()
	restore()
	if errors.Is(err, unix.EPERM) {
		return 0, errfix.With(fmt.Errorf("ulimit needs ptrace, which this node may forbid: %w", err),
			"set kernel.yama.ptrace_scope below 3, or remove the ulimit block")
	} else if err != nil {
		return 0, err
	}
	// ESRCH means that it was killed meanwhile, which the caller learns by reaping it.
	if err := limitAndRelease(pid, limits, attr.Credential); err != nil && !errors.Is(err, unix.ESRCH) {
		_ = unix.Kill(pid, unix.SIGKILL) // our own unreaped child
		return 0, fmt.Errorf("apply ulimit: %w", err)
	}
	return pid, nil
}

// raiseStack lends this process a larger stack limit, because exec decides from
// that limit how much room the stack has to grow.
func raiseStack(limits []Limit) (restore func()) {
	var own unix.Rlimit
	i := slices.IndexFunc(limits, func(limit Limit) bool { return limit.Name == "stack" })
	if i < 0 || unix.Getrlimit(unix.RLIMIT_STACK, &own) != nil {
		return func() {}
	}
	// A soft limit can take any value up to the hard one, which Check has seen to.
	_ = unix.Setrlimit(unix.RLIMIT_STACK, &unix.Rlimit{Cur: max(own.Cur, limits[i].Soft), Max: own.Max})
	return func() { _ = unix.Setrlimit(unix.RLIMIT_STACK, &own) }
}

func limitAndRelease(pid int, limits []Limit, user *syscall.Credential) (err error) {
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Waitid(unix.P_PID, pid, new(unix.Siginfo), unix.WSTOPPED|unix.WEXITED|unix.WNOWAIT, nil)
	}
	if err != nil {
		return err
	}
	if user != nil {
		// Without CAP_SYS_RESOURCE, which containers often lack, prlimit needs our real
		// IDs to be the child's.
		uid, gid := os.Getuid(), os.Getgid()
		defer func() { err = errors.Join(err, setRealIDs(uid, gid)) }()
		if err := setRealIDs(int(user.Uid), int(user.Gid)); err != nil {
			return err
		}
	}
	for _, limit := range limits {
		if err := unix.Prlimit(pid, resources[limit.Name], &unix.Rlimit{Cur: limit.Soft, Max: limit.Hard}, nil); err != nil {
			return fmt.Errorf("%s: %w", limit.Name, err)
		}
	}
	return unix.PtraceDetach(pid)
}

// setRealIDs uses the raw system calls, which change the calling thread alone.
func setRealIDs(uid, gid int) error {
	const unchanged = ^uintptr(0)
	if _, _, errno := unix.RawSyscall(unix.SYS_SETRESGID, uintptr(gid), unchanged, unchanged); errno != 0 {
		return errno
	}
	if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, uintptr(uid), unchanged, unchanged); errno != 0 {
		return errno
	}
	return nil
}
