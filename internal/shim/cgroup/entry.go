package cgroup

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// Entry starts processes inside a task's cgroups while the caller stays
// outside, where the task's limits and its OOM kills do not reach it. It holds
// descriptors, so it works from a thread that can no longer open the files.
type Entry struct {
	// unified is the v2 cgroup, where clone3 can start a process in it.
	unified *os.File
	// Writing 0 to these moves the caller in, and back to where it was.
	enter, leave []*os.File
	// pidsMax is set where the caller, while inside, would count against pids.
	pidsMax *os.File
	// visitors is how many of the caller's threads enter.
	pids, visitors int64
}

// maxThreads is more than a shim has. On v2 without clone3 they all enter together.
const maxThreads = 32

// Open returns the way into the task's cgroups.
func (g Group) Open() (*Entry, error) {
	e := &Entry{}
	if err := e.open(g); err != nil {
		e.Close()
		return nil, fmt.Errorf("open the task's cgroup: %w", err)
	}
	return e, nil
}

func (e *Entry) open(g Group) (err error) {
	if !g.Enabled() {
		return nil
	}
	if g.Unified != "" && canCloneIntoCgroup() {
		e.unified, err = os.Open(g.Unified)
		return err
	}
	if e.visitors = 1; g.Unified != "" {
		e.visitors = maxThreads
	}
	if err := e.openPidsLimit(cmp.Or(g.Unified, g.Pids)); err != nil {
		return err
	}
	membership, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return err
	}
	for _, dir := range g.dirs() {
		// On v1 a single thread can move, and memory stays charged to the main one.
		mount, file := controllerOf(dir), "tasks"
		controller := filepath.Base(mount)
		if g.Unified != "" {
			mount, file, controller = root, "cgroup.procs", ""
		}
		in, err := os.OpenFile(filepath.Join(dir, file), os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		e.enter = append(e.enter, in)
		home := filepath.Join(mount, currentCgroup(string(membership), controller))
		if !exists(home) {
			home = mount // a container's own cgroup is the root of its mount
		}
		out, err := os.OpenFile(filepath.Join(home, file), os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		e.leave = append(e.leave, out)
	}
	return nil
}

func (e *Entry) openPidsLimit(dir string) (err error) {
	if dir == "" {
		return nil
	}
	text, _ := read(dir, "pids.max")
	if e.pids, _ = strconv.ParseInt(text, 10, 64); e.pids > 0 { // else it is "max", or missing
		e.pidsMax, err = os.OpenFile(filepath.Join(dir, "pids.max"), os.O_WRONLY, 0)
	}
	return err
}

// allowPids sets the limit to the task's own and so many more.
func (e *Entry) allowPids(more int64) error {
	if e.pidsMax == nil {
		return nil
	}
	_, err := e.pidsMax.WriteString(strconv.FormatInt(min(e.pids+more, MaxPids), 10))
	return err
}

// canCloneIntoCgroup asks for a clone into a descriptor that is not open. Only
// a kernel that knows the flag (5.7) and permits clone3 gets as far as EBADF.
func canCloneIntoCgroup() bool {
	const notOpen = 1<<31 - 1
	_, err := syscall.ForkExec("", nil, &syscall.ProcAttr{Sys: &syscall.SysProcAttr{UseCgroupFD: true, CgroupFD: notOpen}})
	return errors.Is(err, unix.EBADF)
}

// currentCgroup finds a controller's line in /proc/self/cgroup. On v2 the name is empty.
func currentCgroup(membership, controller string) string {
	for line := range strings.Lines(membership) {
		fields := strings.SplitN(strings.TrimSuffix(line, "\n"), ":", 3)
		if len(fields) == 3 && strings.Contains(","+fields[1]+",", ","+controller+",") {
			return fields[2]
		}
	}
	return "/"
}

// ForkExec is syscall.ForkExec with the child inside the cgroups from its first
// instruction. Call it on a locked thread that is not the main one.
func (e *Entry) ForkExec(path string, argv []string, attr *syscall.ProcAttr) (pid int, err error) {
	if e.unified != nil {
		attr.Sys.UseCgroupFD, attr.Sys.CgroupFD = true, int(e.unified.Fd())
	}
	// The limit and the move cannot change in one step. In this order the task has too much room
	// for a moment. In the other, a fork within its limit would fail.
	if err = errors.Join(e.allowPids(e.visitors), move(e.enter)); err == nil {
		pid, err = syscall.ForkExec(path, argv, attr)
	}
	if leaveErr := errors.Join(move(e.leave), e.allowPids(0)); leaveErr != nil {
		if pid > 0 {
			_ = unix.Kill(pid, unix.SIGKILL) // our own unreaped child
		}
		return 0, leaveErr
	}
	return pid, err
}

func move(files []*os.File) error {
	for _, f := range files {
		if _, err := f.WriteString("0"); err != nil {
			return fmt.Errorf("change cgroup: %w", err)
		}
	}
	return nil
}

// Close releases the descriptors.
func (e *Entry) Close() {
	for _, f := range append(append(e.enter, e.leave...), e.unified, e.pidsMax) {
		_ = f.Close() // nothing is buffered, and a nil file only returns an error
	}
}
