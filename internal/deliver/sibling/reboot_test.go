package sibling

import (
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs/taskfstest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// rebooted leaves a task's secrets/ on disk, as Nomad makes it under umask 027.
func (a *allocation) rebooted(t *testing.T, task string) {
	t.Helper()
	a.startTask(t, task)
	_ = unix.Unmount(a.path(task+"/secrets"), 0) // if it was mounted
	testkit.Must(t, errors.Join(os.Chown(a.path(task), 80123, 80123), os.Chmod(a.path(task), 0o770), os.MkdirAll(a.path(task+"/secrets/db"), 0o750)))
	testkit.Must(t, errors.Join(os.WriteFile(a.path(task+"/secrets/db/password"), []byte("word"), 0o600), os.Chown(a.path(task+"/secrets/db/password"), 7, 8)))
}

func wantAccess(t *testing.T, path string, uid uint32, perm fs.FileMode) {
	t.Helper()
	info, err := os.Stat(path)
	testkit.Must(t, err)
	if owner := info.Sys().(*syscall.Stat_t).Uid; owner != uid || info.Mode().Perm() != perm {
		t.Errorf("%s has owner %d and mode %o, want %d and %o", path, owner, info.Mode().Perm(), uid, perm)
	}
}

func TestRemountMovesWhatNomadWroteIntoMemory(t *testing.T) {
	a := newAllocation(t)
	supplier := a.supplier("certs", "app")
	supply(t, supplier)
	a.rebooted(t, "certs")
	a.rebooted(t, "app")
	t.Chdir(a.path("certs")) // the whole path is too long for a socket
	taskAPI, err := net.Listen("unix", "secrets/api.sock")
	testkit.Must(t, err)
	defer taskAPI.Close()

	for range 2 {
		testkit.Must(t, Remount(a.dir, "certs", supplier.Config.Deliver))
		a.wantMounts(t, 2)
	}
	conn, err := net.Dial("unix", "secrets/api.sock")
	testkit.Must(t, err)
	conn.Close()

	// A sibling may be a running container, which still sees the disk.
	for task, onDisk := range map[string]int{"certs": 0, "app": 1} {
		secrets := a.path(task + "/secrets")
		wantAccess(t, secrets, 80123, 0o770)
		wantAccess(t, secrets+"/db/password", 7, 0o600)
		testkit.Must(t, unix.Unmount(secrets, 0))
		if left, _ := filepath.Glob(secrets + "/db/*"); len(left) != onDisk {
			t.Errorf("on disk for task %s: %q, want %d files", task, left, onDisk)
		}
	}
}

func TestRemountLeavesAloneATaskThatIsNotOursToSupply(t *testing.T) {
	a := newAllocation(t)
	supply(t, a.supplier("other", "app"))
	a.rebooted(t, "app")
	a.rebooted(t, "unclaimed")
	testkit.Must(t, Remount(a.dir, "certs", a.supplier("certs", "app", "unclaimed").Config.Deliver))
	a.wantMounts(t, 0)
}

func TestNothingThatATaskLeftSteersTheRemount(t *testing.T) {
	for kind, leave := range taskfstest.NewOutside(t).Leftovers() {
		for _, name := range []string{"secrets/left", "secrets/db/left", "secrets/api.sock", movedSocket} {
			t.Run(kind+" for "+name, func(t *testing.T) {
				a := newAllocation(t)
				a.rebooted(t, "app")
				testkit.Must(t, leave(a.path("app/"+name)))
				testkit.Must(t, Remount(a.dir, "app", nil))
				a.wantMounts(t, 1)
				wantAccess(t, a.path("app/secrets/db/password"), 7, 0o600)
			})
		}
	}
}
