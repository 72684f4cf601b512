package leftover

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// allocation has one task, "web", which it mounts and collects in the order that Nomad 1.11 does.
type allocation struct {
	t *testing.T
	// base holds data/ID and mounts/ID-web.
	base, id string
}

// onEachHost runs a test where mounts propagate, as under systemd, and where they do not.
func onEachHost(t *testing.T, test func(a allocation)) {
	testkit.NeedRoot(t, "to mount")
	for name, propagation := range map[string]uintptr{"shared mounts": unix.MS_SHARED, "private mounts": unix.MS_PRIVATE} {
		t.Run(name, func(t *testing.T) {
			base := t.TempDir()
			testkit.Must(t, unix.Mount("tmpfs", base, "tmpfs", 0, ""))
			t.Cleanup(func() { testkit.Must(t, unix.Unmount(base, unix.MNT_DETACH)) })
			testkit.Must(t, unix.Mount("", base, "", propagation, ""))
			test(newAllocation(t, base, "one"))
		})
	}
}

func newAllocation(t *testing.T, base, id string) allocation {
	a := allocation{t, base, id}
	for _, dir := range []string{"alloc/logs", "web/local"} {
		testkit.Must(t, os.MkdirAll(a.path(dir), 0o755))
	}
	a.mount("tmpfs", a.path("web/secrets"), 0)
	a.mount("tmpfs", a.path("web/private"), 0)
	a.mountAlias()
	return a
}

func (a allocation) path(name string) string { return filepath.Join(a.base, "data", a.id, name) }
func (a allocation) alias(name string) string {
	return filepath.Join(a.base, "mounts", a.id+"-web", name)
}

func (a allocation) mount(source, point string, flags uintptr) {
	testkit.Must(a.t, os.MkdirAll(point, 0o755))
	testkit.Must(a.t, unix.Mount(source, point, "tmpfs", flags, ""))
}

func (a allocation) mountAlias() {
	a.mount(a.path("web"), a.alias(""), unix.MS_BIND)
	a.mount(a.path("alloc"), a.alias("alloc"), unix.MS_BIND)
	a.mount(a.path("web/secrets"), a.alias("secrets"), unix.MS_BIND)
}

func (a allocation) hold(path string) {
	dir, err := os.Open(path)
	testkit.Must(a.t, err)
	a.t.Cleanup(func() { dir.Close() })
}

// collect goes on after each error, as Nomad does.
func (a allocation) collect() {
	if !errors.Is(unix.Unmount(a.path("web/alloc"), 0), unix.EBUSY) {
		_ = os.RemoveAll(a.path("web/alloc"))
	}
	for _, point := range []string{a.alias("alloc"), a.alias("secrets"), a.alias("")} {
		_ = unix.Unmount(point, 0)
	}
	_ = os.RemoveAll(a.alias(""))
	for _, point := range []string{a.path("web/secrets"), a.path("web/private")} {
		_ = unix.Unmount(point, 0)
	}
	_ = os.RemoveAll(a.path(""))
}

func (a allocation) mounts() (points []string) {
	all, err := procfs.GetMounts()
	testkit.Must(a.t, err)
	for _, mount := range all {
		if strings.HasPrefix(mount.MountPoint, a.path("")) || strings.HasPrefix(mount.MountPoint, a.alias("")) {
			points = append(points, mount.MountPoint)
		}
	}
	return points
}

func (a allocation) wantMounts(want []string) {
	a.t.Helper()
	if got := a.mounts(); !slices.Equal(got, want) {
		a.t.Errorf("the mounts of %s are %q, want %q", a.id, got, want)
	}
}

func TestWhatNomadLeavesIsRemoved(t *testing.T) {
	for name, cause := range map[string]func(allocation){
		"a busy task directory":   func(a allocation) { a.hold(a.alias("local")) },
		"a busy shared directory": func(a allocation) { a.hold(a.alias("alloc")) },
		"busy secrets":            func(a allocation) { a.hold(a.alias("secrets")) },
		"busy real secrets":       func(a allocation) { a.hold(a.path("web/secrets")) },
		"a busy private":          func(a allocation) { a.hold(a.path("web/private")) },
		"mounts made twice":       allocation.mountAlias,
		"a mistyped sibling":      func(a allocation) { a.mount("tmpfs", a.path("typo/secrets"), 0) },
	} {
		t.Run(name, func(t *testing.T) {
			onEachHost(t, func(a allocation) {
				neighbour := newAllocation(a.t, a.base, "two")
				neighbours := neighbour.mounts()
				cause(a)
				if IsCollected(a.path("")) {
					a.t.Fatal("it counts as collected before it is")
				}
				a.collect()
				if len(a.mounts()) == 0 || !IsCollected(a.path("")) {
					a.t.Fatalf("want a collected allocation with mounts left, and got %q", a.mounts())
				}

				for range 2 {
					testkit.Must(a.t, Remove(a.path("")))
					a.wantMounts(nil)
					for _, dir := range []string{a.path(""), a.alias("")} {
						if _, err := os.Stat(dir); err == nil {
							a.t.Errorf("%s is left", dir)
						}
					}
				}
				neighbour.wantMounts(neighbours)
			})
		})
	}
}

func TestTaskKeepsItsMountsIfOnlyTheSharedDirectoryWasDeleted(t *testing.T) {
	onEachHost(t, func(a allocation) {
		before := a.mounts()
		testkit.Must(a.t, os.RemoveAll(a.path("alloc")))
		testkit.Must(a.t, Remove(a.path("")))
		a.wantMounts(before)
	})
}

func TestOperatorsOwnMountIsLeft(t *testing.T) {
	onEachHost(t, func(a allocation) {
		own := filepath.Join(a.base, "debug")
		a.mount(a.path("web"), own, unix.MS_BIND)
		a.collect()
		testkit.Must(a.t, Remove(a.path("")))
		if err := unix.Unmount(own, 0); err != nil {
			a.t.Errorf("the operator's mount is gone: %v", err)
		}
	})
}
