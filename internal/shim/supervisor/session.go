package supervisor

import (
	"runtime/debug"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/jsonsock"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// sessionVariable is in the environment of commands that have no terminal. It
// is all that ties a process which has daemonized to the command that started it.
const sessionVariable = "_LEAF_SESSION"

// session is a command that runs inside the task.
type session struct {
	owner *jsonsock.Conn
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
				proc.KillWithGroup(p, s.ref.PID)
				killed[p.PID] = true
			}
			return len(killed) == before
		})
		debug.FreeOSMemory() // the search has read much of /proc
	}
	_ = unix.Kill(-leader, unix.SIGKILL) // not yet reaped, so the group is still its own
}

// startedBy lists a session's leader, the orphans that carry its mark, and the
// descendants of both. What it cannot find ends with the task.
func (s *supervisor) startedBy(leader int, mark string) []proc.Stat {
	all, _ := s.ref.Processes()
	roots := slices.DeleteFunc(slices.Clone(all), func(p proc.Stat) bool {
		if p.Parent != s.ref.PID || p.PID == s.pid || p.PID == leader {
			return p.PID != leader
		}
		environment, _ := proc.Read(p.PID, "environ")
		return !strings.Contains("\x00"+environment, "\x00"+mark+"\x00")
	})
	found := slices.Clone(roots)
	for _, root := range roots {
		found = append(found, proc.Beneath(root.PID, all)...)
	}
	return found
}
