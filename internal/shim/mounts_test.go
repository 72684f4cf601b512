package shim

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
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
	k.spec.Unveil = append(k.spec.Unveil, sandbox.Unveil{Path: path, Read: true})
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
			allowed(t, p, "test -d "+earlier+" && test ! -e "+earlier+"/file")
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

// withMountsDir points the task's variables into an alloc_mounts_dir, and returns the task's place there.
func (k *task) withMountsDir(mounts string) string {
	point := filepath.Join(mounts, k.spec.AllocID+"-web")
	testkit.Must(k.t, os.MkdirAll(mounts, 0o711))
	testkit.Must(k.t, os.MkdirAll(k.path("alloc"), 0o777))
	k.spec.Env["NOMAD_TASK_DIR"] = point + "/local"
	return point
}

// As after a reboot with alloc_mounts_dir under /run: Nomad has made only that directory again.
func TestLostMountPointIsMadeAgain(t *testing.T) {
	testkit.NeedRoot(t, "to mount")
	forEachUser(t, idle, func(t *testing.T, k *task) {
		run := hostDir(t)
		testkit.Must(t, os.Chmod(run, 0o755))
		testkit.Must(t, os.Mkdir(run+"/closed", 0o700))
		testkit.Must(t, os.Symlink(run, run+"/link"))
		mountWithFile(t, k.path("secrets"))
		for _, mounts := range []string{run + "/mounts", run + "/closed/mounts", run + "/link/mounts", k.base + "/mounts"} {
			for _, k.spec.Landlock = range []bool{true, false} {
				point := k.withMountsDir(mounts)
				p := k.start()
				allowed(t, p, `cd "$NOMAD_TASK_DIR/.." && test "$HOME" = "$PWD" && cat secrets/file && touch local/new alloc/new && rm "$SHARED/new"`)
				denied(t, p, `ln -s / "$NOMAD_TASK_DIR/../alloc/logs/link"`)
				testkit.Must(t, os.Remove(k.path("local/new")))
				if _, err := os.Lstat(point); err == nil {
					t.Errorf("%s was made on the host, where a job's variable named it", point)
				}
				testkit.Must(t, p.Destroy())
				k.collectLogs()
			}
		}
	})
}

func TestForgedMountPointShowsNothingOfAClosedDirectory(t *testing.T) {
	testkit.NeedRoot(t, "to mount")
	t.Parallel()
	k := newTask(t, idle)
	closed := hostDir(t)
	writeFile(t, closed+"/present/file", "secret", 0o644)
	testkit.Must(t, os.Chmod(closed, 0o700))
	k.unveil(closed + "/present/file")
	for _, name := range []string{"present", "absent"} {
		k.spec.Env["NOMAD_TASK_DIR"] = filepath.Join(closed, name, k.spec.AllocID+"-web", "local")
		p := k.start()
		allowed(t, p, `cd "$NOMAD_TASK_DIR"`)
		hidden(t, p, closed+"/present/file")
		testkit.Must(t, p.Destroy())
		k.collectLogs()
	}
}

func TestRelativePathsLeadWhereTheyDoUnderRawExec(t *testing.T) {
	testkit.NeedRoot(t, "to mount")
	forEachUser(t, "", func(t *testing.T, k *task) {
		point := k.withMountsDir(k.base + "/mounts")
		testkit.Must(t, os.Mkdir(point, 0o755))
		for _, bind := range [][2]string{{k.path(""), point}, {k.path("../alloc"), point + "/alloc"}} {
			testkit.Must(t, unix.Mount(bind[0], bind[1], "", unix.MS_BIND, ""))
			t.Cleanup(func() { testkit.Must(t, unix.Unmount(bind[1], unix.MNT_DETACH)) })
		}
		writeFile(t, k.path("../alloc/tool"), "#!/bin/sh\n"+idle, 0o755)
		k.spec.Command, k.spec.Args = "../alloc/tool", nil
		for _, k.spec.Landlock = range []bool{true, false} {
			p := k.start()
			allowed(t, p, "cat ../alloc/tool alloc/tool", "touch ../alloc/a alloc/b ../web/local/c")
			denied(t, p, "touch ../alloc/logs/new", "touch alloc/logs/new")
			testkit.Must(t, p.Destroy())
			k.collectLogs()
		}
	})
}
