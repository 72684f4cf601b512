package testkit

import (
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

// MountHung mounts a file system on dir that answers nothing until the test
// ends, like one whose server has gone. It needs root.
func MountHung(t testing.TB, dir string) {
	t.Helper()
	Must(t, os.MkdirAll(dir, 0o755))
	// This is FUSE, and nobody reads its requests.
	device, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	Must(t, err)
	t.Cleanup(func() {
		Must(t, unix.Close(device))
		Must(t, unix.Unmount(dir, unix.MNT_DETACH))
	})
	Must(t, unix.Mount("hung", dir, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other", device)))
}
