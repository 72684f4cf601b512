// Package cgroup limits, measures and kills one task's processes, on cgroup v1
// and v2. It uses the cgroups that Nomad makes for the task from 1.7 on, and
// makes the same ones where an older Nomad does not.
package cgroup

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/kernelfile"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const root = "/sys/fs/cgroup"

// Mode is the kind of cgroups that this process can manage.
type Mode string

// The values of Mode.
const (
	Off Mode = "off"
	V1  Mode = "v1"
	V2  Mode = "v2"
)

// Detect returns this node's mode. A hybrid hierarchy counts as v1, as it does
// for Nomad. A client that is not root manages no cgroups.
func Detect() Mode {
	switch {
	case os.Geteuid() != 0:
		return Off
	case isWritableMount(root, unix.CGROUP2_SUPER_MAGIC):
		nomadsScale() // now, at the first fingerprint: the plugin may outlive its parent
		return V2
	case isWritableMount(filepath.Join(root, "freezer"), unix.CGROUP_SUPER_MAGIC):
		return V1
	default:
		return Off
	}
}

func isWritableMount(path string, magic int64) bool {
	var st unix.Statfs_t
	return unix.Statfs(path, &st) == nil && st.Type == magic && st.Flags&unix.ST_RDONLY == 0
}

// Resources are the limits that the scheduler gave a task.
type Resources struct {
	CPUShares int64
	MemoryMB  int64
	// MemoryMaxMB is 0 where MemoryMB is the hard limit, and -1 where there is none.
	MemoryMaxMB int64
	// CPUSet lists the reserved cores, if any.
	CPUSet string
	// CgroupPath is Nomad's cpuset_cgroup, empty where Nomad manages no cgroups.
	CgroupPath string
	// Pids is the most processes and threads, or 0 for no limit.
	Pids int64
}

// Group names one task's cgroups. The zero value has none, and its methods do
// nothing. Handles hold it as JSON, so the tags are a stored format.
type Group struct {
	// Unified is the task's cgroup on v2.
	Unified string `json:"unified,omitempty"`

	// The task's cgroups on v1. CPUSet may be shared with other tasks.
	Freezer string `json:"freezer,omitempty"`
	Memory  string `json:"memory,omitempty"`
	CPU     string `json:"cpu,omitempty"`
	CPUSet  string `json:"cpuset,omitempty"`
	// Pids is set only for a task that has such a limit.
	Pids string `json:"pids,omitempty"`

	// Ours lists those that Nomad did not make, and so will not remove.
	Ours []string `json:"ours,omitempty"`
}

// Locate names a task's cgroups and changes nothing.
func Locate(allocID, task string, r Resources) (Group, error) {
	mode := Detect()
	unmanaged := mode == Off || r.CgroupPath == ""
	if r.Pids > 0 && (unmanaged || !canLimitPids(mode)) {
		return Group{}, errfix.JobErrorf("pids_limit needs a Nomad client that runs as root and manages cgroups, with the pids controller; " +
			"remove it, or constrain the job to such nodes")
	}
	if unmanaged {
		return Group{}, nil
	}
	g, err := layout(mode, allocID, task, r.CgroupPath)
	if err != nil {
		return Group{}, err
	}
	if mode == V1 && r.Pids > 0 {
		g.Pids = filepath.Join(root, "pids", "nomad", filepath.Base(g.Freezer))
	}
	for _, dir := range []*string{&g.Memory, &g.CPU, &g.CPUSet} {
		if *dir != "" && !isWritableMount(controllerOf(*dir), unix.CGROUP_SUPER_MAGIC) {
			*dir = ""
		}
	}
	for _, dir := range g.dirs() {
		if !exists(dir) && strings.Contains(filepath.Base(dir), allocID) {
			g.Ours = append(g.Ours, dir)
		}
	}
	return g, nil
}

func canLimitPids(mode Mode) bool {
	if mode == V1 {
		return isWritableMount(filepath.Join(root, "pids"), unix.CGROUP_SUPER_MAGIC)
	}
	return hasController("pids.max")
}

func layout(mode Mode, allocID, task, nomadPath string) (Group, error) {
	name := allocID + "." + task
	nomadPath = filepath.Clean(nomadPath)
	if allocID == "" || strings.Contains(name, "/") || !strings.HasPrefix(nomadPath, root+"/") {
		return Group{}, fmt.Errorf("cgroup %q of task %q is not a task's cgroup under %s", nomadPath, name, root)
	}
	if mode == V2 {
		// We kill by cgroup, so it must be this task's alone.
		if !strings.HasPrefix(filepath.Base(nomadPath), allocID) {
			return Group{}, fmt.Errorf("cgroup %q does not belong to allocation %s", nomadPath, allocID)
		}
		return Group{Unified: nomadPath}, nil
	}
	return Group{
		Freezer: filepath.Join(root, "freezer", "nomad", name),
		Memory:  filepath.Join(root, "memory", "nomad", name),
		CPU:     filepath.Join(root, "cpu", "nomad", name),
		CPUSet:  nomadPath,
	}, nil
}

// controllerOf returns the mount point of a v1 cgroup.
func controllerOf(dir string) string {
	name, _, _ := strings.Cut(strings.TrimPrefix(dir, root+"/"), "/")
	return filepath.Join(root, name)
}

// Enabled reports whether the task has cgroups.
func (g Group) Enabled() bool { return g.members() != "" }

// members is the cgroup that holds the task's processes and no others.
func (g Group) members() string { return cmp.Or(g.Unified, g.Freezer) }

func (g Group) dirs() []string {
	all := []string{g.Unified, g.Freezer, g.Memory, g.CPU, g.CPUSet, g.Pids}
	return slices.DeleteFunc(all, func(dir string) bool { return dir == "" })
}

// Remove deletes the cgroups that we made. Call Kill first.
func (g Group) Remove() error {
	var errs []error
	for _, dir := range g.Ours {
		// A process leaves cgroup.procs a moment before it lets go of the cgroup.
		err := retry(func() (bool, error) {
			err := unix.Rmdir(dir)
			return !errors.Is(err, unix.EBUSY), err
		})
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, fmt.Errorf("remove cgroup %s: %w", dir, err))
		}
	}
	return errors.Join(errs...)
}

// timeout bounds each wait for the kernel. Only a process in uninterruptible
// sleep takes longer to die.
const timeout = 10 * time.Second

// retry calls try until it is done or the timeout passes, and returns its last error.
func retry(try func() (done bool, err error)) (err error) {
	wait.Poll(timeout, func() (done bool) {
		done, err = try()
		return done
	})
	return err
}

func exists(path string) bool { return unix.Access(path, unix.F_OK) == nil }

func read(dir, file string) (string, error) {
	text, err := kernelfile.Read(filepath.Join(dir, file))
	return strings.TrimSpace(text), err
}

// write sets a control file. It does not create one, so a file that this
// kernel lacks gives fs.ErrNotExist.
func write(dir, file, value string) error {
	f, err := os.OpenFile(filepath.Join(dir, file), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteString(value)
	return errors.Join(err, f.Close())
}
