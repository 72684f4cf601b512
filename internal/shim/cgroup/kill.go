package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// ErrSurvivors means that Kill has signalled every process, and some have not ended.
var ErrSurvivors = errors.New("processes survived SIGKILL")

// PIDs lists the task's processes.
func (g Group) PIDs() ([]int, error) {
	if !g.Enabled() {
		return nil, nil
	}
	text, err := read(g.members(), "cgroup.procs")
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENODEV) {
		return nil, nil // removed, which only an empty cgroup can be
	}
	var pids []int
	for field := range strings.FieldsSeq(text) {
		// A process in another pid namespace is listed as 0, which kill would
		// take for our own process group.
		if pid, err := strconv.Atoi(field); err == nil && pid > 0 {
			pids = append(pids, pid)
		}
	}
	return pids, err
}

// Kill ends every process of the task but those to spare, and returns when they are gone.
//
// It freezes them first, so that none forks away or frees its pid for another
// process. Unlike cgroup.kill, that works on v1 and on every v2 kernel.
func (g Group) Kill(spare ...int) error {
	if !g.Enabled() {
		return nil
	}
	victims := func() ([]int, error) {
		pids, err := g.PIDs()
		return slices.DeleteFunc(pids, func(pid int) bool { return slices.Contains(spare, pid) }), err
	}
	// Whoever froze the cgroup last may have crashed before thawing it.
	g.freeze(false)
	return retry(func() (bool, error) {
		if pids, err := victims(); err != nil || len(pids) == 0 {
			return true, err
		}
		g.freeze(true)
		defer g.freeze(false)
		pids, err := victims()
		if err != nil {
			return true, err
		}
		for _, pid := range pids {
			_ = unix.Kill(pid, unix.SIGKILL) // the next round finds survivors
		}
		return false, fmt.Errorf("%w: %v in %s", ErrSurvivors, pids, g.members())
	})
}

// freeze may fail, as v2 has no freezer before Linux 5.2. Kill then takes more rounds.
func (g Group) freeze(frozen bool) {
	v1, v2 := "THAWED", "0"
	if frozen {
		v1, v2 = "FROZEN", "1"
	}
	if g.Unified != "" {
		_ = write(g.Unified, "cgroup.freeze", v2)
	} else {
		_ = write(g.Freezer, "freezer.state", v1)
	}
}
