package taskfs

import (
	"errors"
	"io/fs"

	"golang.org/x/sys/unix"
)

// CopyTo copies the directory's files, links and directories into another, with
// their owners and modes, and so gives nobody access that they lacked. It keeps
// any entry that the other has already. It returns the names of the entries
// that it has not wholly copied: sockets, pipes, hard links, files over maxSize,
// and whatever failed.
func (d *Dir) CopyTo(to *Dir, maxSize int64) (skipped []string, err error) {
	return (&copying{maxSize: maxSize, budget: maxNames}).entries(d, to, maxDepth)
}

type copying struct {
	maxSize int64
	budget  int
}

var errNotCopied = errors.New("not copied")

func (c *copying) entries(from, to *Dir, depth int) (skipped []string, err error) {
	names, err := from.Names()
	for _, name := range names {
		if err := c.entry(from, to, name, depth); err != nil && !errors.Is(err, fs.ErrExist) {
			skipped = append(skipped, name)
		}
	}
	return skipped, err
}

func (c *copying) entry(from, to *Dir, name string, depth int) error {
	if c.budget--; c.budget < 0 || depth == 0 {
		return errNotCopied
	}
	if dir, err := from.Dir(name); err == nil {
		defer dir.Close()
		return c.directory(dir, to, name, depth)
	}
	if target, err := from.Readlink(name); err == nil {
		if len(target) > unix.NAME_MAX { // Readlink has cut it short
			return errNotCopied
		}
		return to.at("link", name, func() error { return unix.Symlinkat(target, to.held.FD, name) })
	}
	data, info, err := from.Read(name, c.maxSize)
	if err != nil || info.Size > c.maxSize {
		return errNotCopied
	}
	if err = to.Create(name, data, info.Owner, info.Perm&fs.ModePerm); err != nil && !errors.Is(err, fs.ErrExist) {
		_ = to.Discard(name, info.Owner.UID) // half a file is worse than none
	}
	return err
}

func (c *copying) directory(from, parent *Dir, name string, depth int) error {
	to, err := parent.MakeDir(name, from.info.Owner, from.info.Perm&fs.ModePerm)
	if err != nil {
		return err
	}
	defer to.Close()
	if skipped, err := c.entries(from, to, depth-1); err != nil || len(skipped) > 0 {
		return errNotCopied
	}
	return nil
}

// MoveSocket renames a socket into another directory of the same file system,
// where it stays connected to its listener. The new name is replaced if taken.
func (d *Dir) MoveSocket(name string, to *Dir, newName string) error {
	if err := CheckName(newName); err != nil {
		return err
	}
	return d.at("move", name, func() error {
		var stat unix.Stat_t
		if err := unix.Fstatat(d.held.FD, name, &stat, unix.AT_SYMLINK_NOFOLLOW); err != nil {
			return err
		}
		if stat.Mode&unix.S_IFMT != unix.S_IFSOCK {
			return ErrWrongType
		}
		return unix.Renameat(d.held.FD, name, to.held.FD, newName)
	})
}
