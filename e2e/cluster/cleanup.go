package cluster

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

const cgroupRoot = "/sys/fs/cgroup"

// cleanUp removes the keeper's descendants, and the mounts, cgroups and files
// that belong to dir.
func cleanUp(dir string) error {
	if err := killDescendants(dir); err != nil {
		return err
	}
	var errs []error
	allocIDs := allocationsIn(dir) // listed again, since tasks may have been starting
	for _, cgroup := range slices.Backward(cgroupsOf(allocIDs)) {
		errs = append(errs, removeCgroup(cgroup))
	}
	for _, id := range allocIDs {
		// Only a group in bridge mode has one.
		namespace := filepath.Join("/var/run/netns", id)
		_ = unix.Unmount(namespace, unix.MNT_DETACH)
		_ = os.Remove(namespace)
	}
	if err := unmountUnder(dir); err != nil {
		return err // removing files through a bind mount would reach the host's own
	}
	return errors.Join(append(errs, os.RemoveAll(dir))...)
}

// descendants lists the processes under root, parents first.
func descendants(root int) ([]procfs.ProcStat, error) {
	all, err := procfs.AllProcs()
	if err != nil {
		return nil, err
	}
	children := map[int][]procfs.ProcStat{}
	for _, proc := range all {
		if stat, err := proc.Stat(); err == nil {
			children[stat.PPID] = append(children[stat.PPID], stat)
		}
	}
	found := children[root]
	for i := 0; i < len(found); i++ {
		found = append(found, children[found[i].PID]...)
	}
	return found, nil
}

func killDescendants(dir string) error {
	deadline := time.Now().Add(defaultTimeout)
	for {
		left, err := descendants(os.Getpid())
		if err != nil || len(left) == 0 {
			return err
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("process %d (%s) survives SIGKILL", left[0].PID, left[0].Comm)
		}
		for _, proc := range left {
			_ = unix.Kill(proc.PID, unix.SIGKILL) // it may have ended by itself
		}
		// In every round, since a shim may have frozen its task just before it was killed.
		for _, cgroup := range cgroupsOf(allocationsIn(dir)) {
			thaw(cgroup)
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func mountsUnder(dir string) ([]string, error) {
	mounts, err := procfs.GetMounts()
	if err != nil {
		return nil, err
	}
	var points []string
	for _, mount := range mounts {
		if strings.HasPrefix(mount.MountPoint+"/", dir+"/") {
			points = append(points, strings.ReplaceAll(mount.MountPoint, `\040`, " "))
		}
	}
	return points, nil
}

func unmountUnder(dir string) error {
	const deepestStack = 10
	for attempt := 0; ; attempt++ {
		points, err := mountsUnder(dir)
		if err != nil || len(points) == 0 {
			return err
		}
		if attempt == deepestStack {
			return fmt.Errorf("cannot unmount %v", points)
		}
		for _, point := range slices.Backward(points) {
			_ = unix.Unmount(point, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW) // the next listing tells
		}
	}
}

func allocationsIn(dir string) []string {
	paths, _ := filepath.Glob(filepath.Join(dir, "*", "data", "alloc", "*-*-*-*-*")) // the pattern is valid
	for i, path := range paths {
		paths[i] = filepath.Base(path)
	}
	return paths
}

// cgroupsOf lists the cgroups with one of these allocation IDs in their path,
// parents first.
func cgroupsOf(allocIDs []string) []string {
	if len(allocIDs) == 0 {
		return nil
	}
	var found []string
	_ = filepath.WalkDir(cgroupRoot, func(path string, entry fs.DirEntry, err error) error {
		named := func(id string) bool { return strings.Contains(path, id) }
		if err == nil && entry.IsDir() && slices.ContainsFunc(allocIDs, named) {
			found = append(found, path)
		}
		return nil // other cgroups come and go meanwhile
	})
	return found
}

// thaw lets SIGKILL reach a frozen cgroup v1.
func thaw(cgroup string) {
	if state, err := os.OpenFile(filepath.Join(cgroup, "freezer.state"), os.O_WRONLY, 0); err == nil {
		_, _ = state.WriteString("THAWED")
		_ = state.Close()
	}
}

func removeCgroup(path string) error {
	deadline := time.Now().Add(5 * time.Second)
	for {
		err := unix.Rmdir(path)
		if err == nil || errors.Is(err, unix.ENOENT) {
			return nil
		}
		if !errors.Is(err, unix.EBUSY) || time.Now().After(deadline) {
			return fmt.Errorf("remove cgroup %s: %w", path, err)
		}
		time.Sleep(10 * time.Millisecond)
	}
}

// cgroupParents tracks the cgroups under which Nomad puts its tasks'. Clusters
// that overlap share them, so each holds a lock on one file, which lists those
// that were there before the first, and the last to end removes the others.
type cgroupParents struct{ ledger *os.File }

func findCgroupParents() []string {
	v2, _ := filepath.Glob(cgroupRoot + "/nomad*") // the patterns are valid
	v1, _ := filepath.Glob(cgroupRoot + "/*/nomad*")
	return append(v2, v1...)
}

func claimCgroupParents() cgroupParents {
	ledger, err := os.OpenFile("/run/leaf-e2e-cgroups", os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return cgroupParents{} // not root, so Nomad will make none
	}
	if unix.Flock(int(ledger.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil && ledger.Truncate(0) == nil {
		_, _ = ledger.WriteAt([]byte(strings.Join(findCgroupParents(), "\n")), 0)
	}
	_ = unix.Flock(int(ledger.Fd()), unix.LOCK_SH)
	return cgroupParents{ledger}
}

func (p cgroupParents) release() {
	if p.ledger == nil {
		return
	}
	defer p.ledger.Close()
	if unix.Flock(int(p.ledger.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil {
		return
	}
	before, err := io.ReadAll(p.ledger)
	if err != nil {
		return
	}
	for _, parent := range findCgroupParents() {
		if !slices.Contains(strings.Split(string(before), "\n"), parent) {
			removeEmptyCgroups(parent)
		}
	}
}

func removeEmptyCgroups(path string) {
	entries, _ := os.ReadDir(path)
	for _, entry := range entries {
		if entry.IsDir() {
			removeEmptyCgroups(filepath.Join(path, entry.Name()))
		}
	}
	_ = unix.Rmdir(path) // the kernel refuses while a process is in it
}
