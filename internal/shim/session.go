package shim

import (
	"runtime/debug"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// sessionVariable is in the environment of commands that have no terminal. It
// is all that ties a process which has daemonized to the command that started it.
const sessionVariable = "_LEAF_SESSION"

// session is a command that runs inside the task.
type session struct {
	owner *conn
	// mark is its sessionVariable, as name=value. It is empty on a terminal,
	// where what a person detaches is meant to stay.
	mark string
}

// endSession kills a command whose caller has left, with what it started.
// Scripts are run again and again, so their leftovers would pile up.
func (s *supervisor) endSession(leader int, mark string) {
	if mark != "" {
		// A killed process forks no more, so a round that finds no new one is the last.
		killed := map[int]bool{}
		wait.Poll(lookupTimeout, func() bool {
			before := len(killed)
			for _, p := range s.startedBy(leader, mark) {
				killWithGroup(p, s.ref.PID)
				killed[p.pid] = true
			}
			return len(killed) == before
		})
		debug.FreeOSMemory() // the search has read much of /proc
	}
	_ = unix.Kill(-leader, unix.SIGKILL) // not yet reaped, so the group is still its own
}

// startedBy lists a session's leader, the orphans that carry its mark, and the
// descendants of both. What it cannot find ends with the task.
func (s *supervisor) startedBy(leader int, mark string) []procStat {
	all, _ := s.ref.processes()
	roots := slices.DeleteFunc(slices.Clone(all), func(p procStat) bool {
		if p.parent != s.ref.PID || p.pid == s.pid || p.pid == leader {
			return p.pid != leader
		}
		environment, _ := readProc(p.pid, "environ")
		return !strings.Contains("\x00"+environment, "\x00"+mark+"\x00")
	})
	found := slices.Clone(roots)
	for _, root := range roots {
		found = append(found, beneath(root.pid, all)...)
	}
	return found
}

// hasLeft reports whether the other side has closed the connection.
func (c *conn) hasLeft() (left bool) {
	raw, err := c.SyscallConn()
	if err != nil {
		return true
	}
	err = raw.Control(func(fd uintptr) {
		n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}, 0)
		left = n > 0
	})
	return left || err != nil
}
