package shim

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/testkit"
)

// newTaskOnSharedMounts lays a task out on a file system whose mounts propagate,
// as under systemd.
func newTaskOnSharedMounts(t *testing.T) *task {
	testkit.NeedRoot(t, "to mount")
	t.Parallel()
	base := hostDir(t)
	mountWithFile(t, base)
	testkit.Must(t, unix.Mount("", base, "", unix.MS_SHARED, ""))
	return newTaskIn(t, base, idle)
}

// mountWithFile mounts a file system that holds only "file".
func mountWithFile(t *testing.T, dir string) {
	t.Helper()
	testkit.Must(t, os.MkdirAll(dir, 0o755))
	testkit.Must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "mode=0755"))
	t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) }) // unless the test has
	writeFile(t, filepath.Join(dir, "file"), "text", 0o644)
}

func (k *task) unveil(path string) {
	k.spec.Unveil = append(k.spec.Unveil, config.Unveil{Path: path, Read: true})
}

func TestTaskHoldsNoMountThatItCannotUse(t *testing.T) {
	k := newTaskOnSharedMounts(t)
	mountWithFile(t, k.path("secrets"))
	mountWithFile(t, k.base+"/data/alloc/unusable-earlier/web/secrets")
	mountWithFile(t, k.base+"/unusable-disk")
	p := k.start()
	mountWithFile(t, k.base+"/data/alloc/unusable-later/web/secrets")

	allowed(t, p, "cat secrets/file", "grep /web/secrets /proc/self/mountinfo")
	if out, _ := inside(t, p, "grep unusable- /proc/self/mountinfo"); out != "" {
		t.Errorf("the task's namespace holds:\n%s", out)
	}
}

func TestUnveiledPathFollowsTheHostsMounts(t *testing.T) {
	for name, unveiled := range map[string]string{"beside Nomad's directories": "/srv", "above them": ""} {
		t.Run(name, func(t *testing.T) {
			k := newTaskOnSharedMounts(t)
			earlier, later := k.base+"/srv/earlier", k.base+"/srv/later"
			mountWithFile(t, earlier)
			k.unveil(k.base + unveiled)
			p := k.start()
			allowed(t, p, "cat "+earlier+"/file")

			mountWithFile(t, later)
			testkit.Must(t, unix.Unmount(earlier, unix.MNT_DETACH))
			allowed(t, p, "cat "+later+"/file")
			denied(t, p, "cat "+earlier+"/file")
		})
	}
}

func TestUnveiledLinkMayPassThroughAnotherFileSystem(t *testing.T) {
	k := newTaskOnSharedMounts(t)
	mountWithFile(t, k.base+"/between")
	mountWithFile(t, k.base+"/target")
	testkit.Must(t, os.Symlink(k.base+"/target", k.base+"/between/link"))
	testkit.Must(t, os.Symlink(k.base+"/between/link", k.base+"/link"))
	k.unveil(k.base + "/link")
	allowed(t, k.start(), "cat "+k.base+"/link/file")
}

func TestFileBesideNomadsDirectoriesStaysHidden(t *testing.T) {
	k := newTaskOnSharedMounts(t)
	writeFile(t, k.base+"/token", "secret", 0o644)
	k.spec.Hide = append(k.spec.Hide, k.base+"/token")
	allowed(t, k.start(), "test -c "+k.base+"/token")
}
