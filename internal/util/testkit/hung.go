package testkit

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

// MountHung mounts a file system on dir that answers nothing, like one whose
// server has gone, until unmount is called or the test ends. It needs root.
func MountHung(t testing.TB, dir string) (unmount func()) {
	t.Helper()
	Must(t, os.MkdirAll(dir, 0o755))
	// This is FUSE, and nobody reads its requests.
	device, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	Must(t, err)
	// By its parent, which may have been moved by then.
	parent, err := unix.Open(filepath.Dir(dir), unix.O_PATH|unix.O_CLOEXEC, 0)
	Must(t, err)
	point := fmt.Sprintf("/proc/self/fd/%d/%s", parent, filepath.Base(dir))
	unmount = sync.OnceFunc(func() {
		Must(t, errors.Join(unix.Close(device), unix.Unmount(point, unix.MNT_DETACH), unix.Close(parent)))
	})
	t.Cleanup(unmount)
	Must(t, unix.Mount("hung", dir, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other", device)))
	return unmount
}
