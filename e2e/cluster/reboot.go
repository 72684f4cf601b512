package cluster

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// RunDir returns the directory that stands for /run on the client's host, which
// PowerOff empties. In HCL it is @RUN@.
func (a *NomadAgent) RunDir() string { return filepath.Join(a.cluster.Dir, a.Name, "run") }

// PowerOff leaves a client what a loss of power would: its disk, with no process
// and no mount, with RunDir empty and the default StateDir gone. The next Start
// has a new boot ID, as has each Command from now on. It needs root.
//
// It also ends any task that has outlived the plugin of another client.
func (a *NomadAgent) PowerOff(t TB) {
	t.Helper()
	a.Kill(t)
	Eventually(t, "the processes of "+a.Name+" to end", func() error { return a.cluster.killOrphans(t) })

	dir := filepath.Join(a.cluster.Dir, a.Name)
	testkit.Must(t, unmountUnder(dir))
	testkit.Must(t, errors.Join(os.RemoveAll(a.RunDir()), os.RemoveAll(a.StateDir)))
	makeDir(t, a.RunDir())

	// The boot ID is replaced in a mount namespace. Sharing this directory with
	// it keeps the client's mounts visible to the test.
	testkit.Must(t, syscall.Mount(dir, dir, "", syscall.MS_BIND, ""))
	testkit.Must(t, syscall.Mount("", dir, "", syscall.MS_PRIVATE, ""))
	testkit.Must(t, syscall.Mount("", dir, "", syscall.MS_SHARED, ""))
	a.bootIDFile = a.cluster.WriteFile(t, a.Name+"/boot_id", newUUID()+"\n")
}

// killOrphans kills each process of the cluster that no running agent is an
// ancestor of, and returns an error if there was one.
func (c *Cluster) killOrphans(t TB) (err error) {
	all := c.Processes(t)
	var owned []int
	for _, p := range c.allProcesses() {
		if !p.Running() {
			continue
		}
		children, err := descendants(p.PID())
		if err != nil {
			return err
		}
		owned = append(owned, p.PID())
		for _, child := range children {
			owned = append(owned, child.PID)
		}
	}
	for _, pid := range all {
		if !slices.Contains(owned, pid) && syscall.Kill(pid, syscall.SIGKILL) == nil {
			err = fmt.Errorf("process %d was still there", pid)
		}
	}
	return err
}

// withBootID makes a command line see the boot ID in file, if there is one.
// /proc is made private first, so that the mount cannot reach this machine's.
func withBootID(file string, args []string) []string {
	if file == "" {
		return args
	}
	const script = `mount --make-rprivate /proc && mount --bind "$0" /proc/sys/kernel/random/boot_id && exec "$@"`
	return append([]string{"unshare", "--mount", "--propagation=unchanged", "sh", "-c", script, file}, args...)
}
