// Package taskfs is how the plugin and the shim, which are root, touch paths that a task
// can write. Every operation names one entry of an open directory, so no link
// is followed and no rename redirects it. Owners and modes are set only through
// the descriptor of something just created or just examined, so a hard link
// gains a task nothing. Nothing here waits on a pipe, a device or a lease.
package taskfs

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// ErrWrongType means that a link, or some other kind of file than the expected
// one, has the name.
var ErrWrongType = errors.New("a link or another kind of file is in its place")

// IgnoreMissing returns nil if err says only that a task has removed or replaced an entry.
func IgnoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, ErrWrongType) {
		return nil
	}
	return err
}

// Owner is a user and a group, by number.
type Owner struct{ UID, GID int }

// Self returns the owner of the files that this process creates.
func Self() Owner { return Owner{UID: os.Geteuid(), GID: os.Getegid()} }

// Info describes an entry itself, never what it links to.
type Info struct {
	Owner Owner
	// Perm holds the permission bits, with setuid, setgid and sticky as the
	// kernel numbers them.
	Perm fs.FileMode
	Size int64
	// Device differs between any two mounted tmpfs.
	Device uint64
	Inode  uint64
}

func infoOf(stat *unix.Stat_t) Info {
	return Info{
		Owner:  Owner{UID: int(stat.Uid), GID: int(stat.Gid)},
		Perm:   fs.FileMode(stat.Mode &^ unix.S_IFMT),
		Size:   stat.Size,
		Device: stat.Dev,
		Inode:  stat.Ino,
	}
}

// Dir is an open directory. It stays the same one whatever is renamed.
type Dir struct {
	held PathFD
	info Info
}

// OpenDir opens base, then each name in turn. Links are followed in base alone,
// which must be a path that no task can change, such as an allocation's root.
func OpenDir(base string, names ...string) (*Dir, error) {
	dir, err := asDir(openPath(unix.AT_FDCWD, base, base, unix.O_DIRECTORY))
	for _, name := range names {
		if err != nil {
			break
		}
		parent := dir
		dir, err = parent.Dir(name)
		parent.Close()
	}
	return dir, err
}

// Dir opens the directory with this name.
func (d *Dir) Dir(name string) (*Dir, error) { return asDir(d.held.entry(name, unix.O_DIRECTORY)) }

func asDir(held PathFD, err error) (*Dir, error) {
	if failed, ok := errors.AsType[*fs.PathError](err); ok {
		if failed.Op = "open directory"; errors.Is(err, unix.ENOTDIR) {
			failed.Err = ErrWrongType
		}
	}
	if err != nil {
		return nil, err
	}
	return &Dir{held: held, info: infoOf(&held.Stat)}, nil
}

// CheckName refuses anything but the name of one directory entry.
func CheckName(name string) error {
	if name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00") {
		return fmt.Errorf("%q is not a plain name", name)
	}
	return nil
}

// Close releases the directory.
func (d *Dir) Close() {
	d.held.close()
	d.held.FD = -1
}

// Info describes the directory as it was when it was opened.
func (d *Dir) Info() Info { return d.info }

// Stat describes the entry with this name.
func (d *Dir) Stat(name string) (Info, error) {
	var stat unix.Stat_t
	err := d.at("stat", name, func() error { return unix.Fstatat(d.held.FD, name, &stat, unix.AT_SYMLINK_NOFOLLOW) })
	return infoOf(&stat), err
}

// MakeDir creates a directory and opens it. The name must be free.
func (d *Dir) MakeDir(name string, owner Owner, perm fs.FileMode) (*Dir, error) {
	if err := d.at("create directory", name, func() error { return unix.Mkdirat(d.held.FD, name, 0o700) }); err != nil {
		return nil, err
	}
	dir, err := d.Dir(name)
	if err != nil {
		return nil, err
	}
	// A task may have renamed another directory to this name meanwhile. An
	// empty one of our own is as good as the one we made.
	names, err := dir.Names()
	if err == nil && (len(names) > 0 || dir.info.Owner.UID != os.Geteuid()) {
		err = d.fail("create directory", name, errors.New("another directory took its place"))
	}
	if err == nil {
		err = dir.SetAccess(owner, perm)
	}
	if err != nil {
		dir.Close()
		return nil, err
	}
	return dir, nil
}

// OpenOrMake opens a directory, or makes it as our own. It replaces a link or a file
// that has the directory's name.
func (d *Dir) OpenOrMake(name string, perm fs.FileMode) (*Dir, error) {
	dir, err := d.Dir(name)
	if errors.Is(err, ErrWrongType) {
		if err = d.Discard(name, Self().UID); err == nil {
			err = fs.ErrNotExist
		}
	}
	if !errors.Is(err, fs.ErrNotExist) {
		return dir, err
	}
	if dir, err = d.MakeDir(name, Self(), perm); err != nil {
		if dir, openErr := d.Dir(name); openErr == nil {
			return dir, nil // Nomad, or another start, was making it too
		}
	}
	return dir, err
}

// SetAccess sets the directory's owner and mode. The caller must know from Info
// that the directory is the task's to have.
func (d *Dir) SetAccess(owner Owner, perm fs.FileMode) error {
	err := unix.Fchownat(d.held.FD, "", owner.UID, owner.GID, unix.AT_EMPTY_PATH)
	if err == nil {
		err = unix.Chmod(d.held.ProcPath(), uint32(perm))
	}
	if err != nil {
		return &fs.PathError{Op: "set the owner and mode of", Path: d.held.Path, Err: err}
	}
	d.info.Owner, d.info.Perm = owner, perm
	return nil
}

// maxNames keeps a task from costing us time and memory with a huge directory.
const maxNames = 1024

// Names lists the directory's first 1024 entries.
func (d *Dir) Names() ([]string, error) { return d.NamesWithPrefix("") }

// NamesWithPrefix lists the first 1024 entries whose names start so.
func (d *Dir) NamesWithPrefix(prefix string) (names []string, err error) {
	for name, err := range d.held.names() {
		if err != nil {
			return names, err
		}
		if strings.HasPrefix(name, prefix) {
			names = append(names, name)
		}
		if len(names) == maxNames {
			break
		}
	}
	return names, nil
}

// names yields a directory's entries, and ends at the first error.
func (p PathFD) names() iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		fd, err := unix.Openat(p.FD, ".", unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		if err != nil {
			yield("", &fs.PathError{Op: "list", Path: p.Path, Err: err})
			return
		}
		file := os.NewFile(uintptr(fd), p.Path)
		defer file.Close()
		for err == nil {
			var batch []string
			batch, err = file.Readdirnames(maxNames)
			for _, name := range batch {
				if !yield(name, nil) {
					return
				}
			}
		}
		if !errors.Is(err, io.EOF) {
			yield("", err)
		}
	}
}

// at runs a system call on one entry, and names the entry if it fails.
func (d *Dir) at(op, name string, call func() error) error {
	if err := CheckName(name); err != nil {
		return err
	}
	if err := call(); err != nil {
		return d.fail(op, name, err)
	}
	return nil
}

func (d *Dir) fail(op, name string, err error) error {
	return &fs.PathError{Op: op, Path: d.join(name), Err: err}
}

func (d *Dir) join(name string) string { return filepath.Join(d.held.Path, name) }
