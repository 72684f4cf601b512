package taskfs

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs/taskfstest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func tempDir(t *testing.T) *Dir {
	t.Helper()
	dir, err := OpenDir(t.TempDir())
	testkit.Must(t, err)
	t.Cleanup(dir.Close)
	return dir
}

// someoneElse is the owner that a root plugin would hand files to.
func someoneElse() Owner {
	if os.Geteuid() == 0 {
		return Owner{UID: 81234, GID: 81235}
	}
	return Self()
}

func TestNoLeftoverIsFollowedOrOpened(t *testing.T) {
	for kind, leave := range taskfstest.NewOutside(t).Leftovers() {
		t.Run(kind, func(t *testing.T) {
			dir := tempDir(t)
			testkit.Must(t, leave(dir.join("x")))

			if _, err := OpenDir(dir.held.Path, "x"); !errors.Is(err, ErrWrongType) {
				t.Errorf("OpenDir: %v, want ErrWrongType", err)
			}
			if data, _, err := dir.Read("x", 100); err == nil {
				t.Errorf("Read returned %q", data)
			}
			if err := dir.Create("x", []byte("key"), someoneElse(), 0o600); !errors.Is(err, fs.ErrExist) {
				t.Errorf("Create: %v, want ErrExist", err)
			}
			if _, err := dir.MakeDir("x", someoneElse(), 0o755); !errors.Is(err, fs.ErrExist) {
				t.Errorf("MakeDir: %v, want ErrExist", err)
			}
			testkit.Must(t, dir.Link("x", "target"))
			if target, err := dir.Readlink("x"); target != "target" {
				t.Errorf("after Link, Readlink = %q, %v", target, err)
			}

			testkit.Must(t, os.Mkdir(dir.join("tree"), 0o755))
			testkit.Must(t, leave(dir.join("tree/x")))
			testkit.Must(t, dir.Discard("tree", os.Geteuid()))
			if names, _ := dir.Names(); len(names) != 1 {
				t.Errorf("after Discard the directory holds %q, want only x", names)
			}
		})
	}
}

func TestOnlyPlainNamesAreTaken(t *testing.T) {
	dir := tempDir(t)
	testkit.Must(t, os.MkdirAll(dir.join("a/b"), 0o755))
	for _, name := range []string{"", ".", "..", "a/b", "/etc", "a\x00"} {
		_, openErr := dir.Dir(name)
		_, statErr := dir.Stat(name)
		for _, err := range []error{openErr, statErr, dir.Discard(name, os.Geteuid()), dir.Link(name, "x"), dir.Unmount(name)} {
			if err == nil || !strings.Contains(err.Error(), "not a plain name") {
				t.Errorf("name %q: %v, want a refusal", name, err)
			}
		}
	}
}

func TestTheOperatorsOwnLinksAreFollowed(t *testing.T) {
	dir := tempDir(t)
	testkit.Must(t, os.MkdirAll(dir.join("disk/task"), 0o755))
	testkit.Must(t, os.Symlink("disk", dir.join("data")))
	task, err := OpenDir(dir.join("data"), "task")
	testkit.Must(t, err)
	task.Close()
}

func TestOwnerAndModeHoldWhateverTheUmask(t *testing.T) {
	parent := tempDir(t)
	defer unix.Umask(unix.Umask(0o077))
	dir, err := parent.MakeDir("dir", someoneElse(), 0o755)
	testkit.Must(t, err)
	defer dir.Close()
	testkit.Must(t, dir.Create("file", []byte("content"), someoneElse(), 0o644))

	if info, _ := parent.Stat("dir"); info.Owner != someoneElse() || info.Perm != 0o755 {
		t.Errorf("the directory is %+v", info)
	}
	if data, info, err := dir.Read("file", 4); string(data) != "cont" || info.Owner != someoneElse() || info.Perm != 0o644 || info.Size != 7 {
		t.Errorf("Read = %q, %+v, %v", data, info, err)
	}
}

func TestAnOpenDirectoryIgnoresRenames(t *testing.T) {
	parent := tempDir(t)
	dir, err := parent.MakeDir("dir", Self(), 0o755)
	testkit.Must(t, err)
	defer dir.Close()
	testkit.Must(t, os.Rename(parent.join("dir"), parent.join("moved")))
	testkit.Must(t, os.Symlink(taskfstest.NewOutside(t).Dir, parent.join("dir")))

	testkit.Must(t, dir.Create("key", nil, someoneElse(), 0o600))
	testkit.Must(t, dir.SetAccess(someoneElse(), 0o711))
	_, err = os.Stat(parent.join("moved/key"))
	testkit.Must(t, err)
}

func TestMakeDirGivesAwayNoDirectorySwappedIn(t *testing.T) {
	dir := tempDir(t)
	testkit.Must(t, os.MkdirAll(dir.join("private/content"), 0o700))
	private, err := os.Open(dir.join("private"))
	testkit.Must(t, err)
	defer private.Close()

	stop := make(chan struct{})
	var task sync.WaitGroup
	task.Go(func() {
		for {
			select {
			case <-stop:
				return
			default:
				_ = unix.Renameat2(dir.held.FD, "private", dir.held.FD, "new", unix.RENAME_EXCHANGE)
			}
		}
	})
	for range 3000 {
		if made, err := dir.MakeDir("new", someoneElse(), 0o755); err == nil {
			made.Close()
		}
		_ = unix.Unlinkat(dir.held.FD, "new", unix.AT_REMOVEDIR)
	}
	close(stop)
	task.Wait()

	if info, err := private.Stat(); err != nil || info.Mode().Perm() != 0o700 {
		t.Errorf("the directory that was swapped in has mode %v (%v), want 0700 still", info.Mode(), err)
	}
}

func TestALeaseDelaysNoRead(t *testing.T) {
	dir := tempDir(t)
	holder, err := os.Create(dir.join("leased"))
	testkit.Must(t, err)
	defer holder.Close()
	_, err = unix.FcntlInt(holder.Fd(), unix.F_SETLEASE, unix.F_WRLCK)
	testkit.Must(t, err)
	if _, _, err := dir.Read("leased", 1); !errors.Is(err, unix.EWOULDBLOCK) {
		t.Errorf("Read: %v, want EWOULDBLOCK", err)
	}
}

func TestLinkReplacesADirectory(t *testing.T) {
	dir := tempDir(t)
	testkit.Must(t, os.MkdirAll(dir.join("x/content"), 0o755))
	testkit.Must(t, dir.Link("x", "target"))
	if target, err := dir.Readlink("x"); target != "target" {
		t.Errorf("Readlink = %q, %v", target, err)
	}
}

func TestDiscardSetsAsideWhatItMustNotDelete(t *testing.T) {
	for name, test := range map[string]struct {
		uid  int
		fill func(tree string) error
	}{
		"another user's": {os.Geteuid() + 1, func(tree string) error { return os.Mkdir(tree+"/content", 0o755) }},
		"too deep":       {os.Geteuid(), func(tree string) error { return os.MkdirAll(tree+strings.Repeat("/d", 3*maxDepth), 0o755) }},
		"too large": {os.Geteuid(), func(tree string) (err error) {
			for i := range maxNames + 1 {
				err = errors.Join(err, os.Symlink("x", filepath.Join(tree, strconv.Itoa(i))))
			}
			return err
		}},
	} {
		t.Run(name, func(t *testing.T) {
			dir := tempDir(t)
			testkit.Must(t, os.Mkdir(dir.join("tree"), 0o755))
			testkit.Must(t, test.fill(dir.join("tree")))
			testkit.Must(t, dir.Discard("tree", test.uid))

			if _, err := dir.Stat("tree"); !errors.Is(err, fs.ErrNotExist) {
				t.Errorf("the name is not free: %v", err)
			}
			if kept, _ := filepath.Glob(dir.join(ScratchPrefix + "*/*")); len(kept) == 0 {
				t.Error("the content was deleted")
			}
		})
	}
}

func TestMountFollowsTheDescriptorAndNotTheName(t *testing.T) {
	testkit.NeedRoot(t, "to mount or to change owners")
	parent, outside := tempDir(t), taskfstest.NewOutside(t)
	dir, err := parent.MakeDir("secrets", Self(), 0o777)
	testkit.Must(t, err)
	defer dir.Close()
	testkit.Must(t, os.Rename(parent.join("secrets"), parent.join("moved")))
	testkit.Must(t, os.Symlink(outside.Dir, parent.join("secrets")))

	isMounted := func() bool {
		moved, err := parent.Dir("moved")
		testkit.Must(t, err)
		defer moved.Close()
		return moved.IsTmpfsOn(parent)
	}
	t.Cleanup(func() { testkit.Must(t, parent.Unmount("moved")) })
	testkit.Must(t, dir.MountTmpfs(1))
	if !isMounted() {
		t.Fatal("the directory that was opened is not mounted on")
	}

	testkit.Must(t, os.Symlink("moved", parent.join("link")))
	testkit.Must(t, parent.Unmount("link"))
	testkit.Must(t, os.WriteFile(parent.join("moved/file"), nil, 0o600))
	if err := parent.Discard("moved", os.Geteuid()); err == nil {
		t.Error("Discard of a mount point succeeded")
	}
	if _, err := os.Stat(parent.join("moved/file")); err != nil {
		t.Errorf("Unmount followed a link, or Discard entered a mount: %v", err)
	}

	testkit.Must(t, dir.MountTmpfs(1))
	testkit.Must(t, parent.Unmount("moved"))
	if isMounted() {
		t.Error("Unmount left one of two stacked mounts")
	}
}
