package volume

import (
	"errors"
	"fmt"
	"math"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// userNamespace returns the namespace by which an id-mapped mount shows onDisk as shown.
func userNamespace(onDisk, shown owner) (*os.File, error) {
	syscall.ForkLock.Lock()
	pid, errno := forkAndExit()
	syscall.ForkLock.Unlock()
	if errno != 0 {
		return nil, errno
	}
	defer func() { _, _ = unix.Wait4(pid, nil, 0, nil) }() // else the supervisor reaps it
	dir := fmt.Sprintf("/proc/%d/", pid)
	err := errors.Join(
		os.WriteFile(dir+"uid_map", []byte(swap(onDisk.uid, shown.uid)), 0),
		os.WriteFile(dir+"gid_map", []byte(swap(onDisk.gid, shown.gid)), 0))
	if err != nil {
		return nil, err
	}
	return os.Open(dir + "ns/user")
}

// forkAndExit makes a child in a new user namespace. Only a process can make one, and
// a zombie keeps it until it is reaped. The child must not enter Go's runtime.
//
//go:nosplit
//go:norace
func forkAndExit() (pid int, errno syscall.Errno) {
	child, _, errno := syscall.RawSyscall6(unix.SYS_CLONE, unix.CLONE_NEWUSER|uintptr(unix.SIGCHLD), 0, 0, 0, 0, 0)
	if errno == 0 && child == 0 {
		_, _, _ = syscall.RawSyscall6(unix.SYS_EXIT_GROUP, 0, 0, 0, 0, 0, 0)
	}
	return int(child), errno
}

// swap returns a map in which two IDs change places and all others stay as they are.
// If they were left out, the kernel would refuse every write to their files.
func swap(a, b uint32) string {
	var lines strings.Builder
	line := func(from, to, count uint32) {
		if count > 0 {
			fmt.Fprintln(&lines, from, to, count)
		}
	}
	low, high := min(a, b), max(a, b)
	line(0, 0, low)
	line(low, high, 1)
	if low != high {
		line(low+1, low+1, high-low-1)
		line(high, low, 1)
	}
	line(high+1, high+1, math.MaxUint32-high-1)
	return lines.String()
}
