package taskfs

import (
	"errors"
	"strings"

	"golang.org/x/sys/unix"
)

// maxDepth and maxNames bound the work of one Discard.
const maxDepth = 8

// Discard frees a name, if it is taken. It empties only directories of the
// given user, since a task can rename others' directories into our way. What it
// may not or cannot cheaply delete, it leaves under a ScratchName.
func (d *Dir) Discard(name string, uid int) error {
	return d.at("remove", name, func() error {
		removal := removal{uid: uid, budget: maxNames}
		err := removal.remove(d, name, maxDepth)
		if err == nil || strings.HasPrefix(name, ScratchPrefix) {
			return err
		}
		return unix.Renameat(d.held.FD, name, d.held.FD, ScratchName())
	})
}

type removal struct {
	uid    int
	budget int
}

func (r *removal) remove(parent *Dir, name string, depth int) error {
	r.budget--
	err := unix.Unlinkat(parent.held.FD, name, 0)
	if errors.Is(err, unix.EISDIR) {
		if depth > 0 {
			r.empty(parent, name, depth-1)
		}
		err = unix.Unlinkat(parent.held.FD, name, unix.AT_REMOVEDIR)
	}
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

// empty reports no error: the removal of the directory, which follows, does.
func (r *removal) empty(parent *Dir, name string, depth int) {
	dir, err := parent.Dir(name)
	if err != nil {
		return
	}
	defer dir.Close()
	if dir.info.Owner.UID != r.uid || dir.info.Device != parent.info.Device {
		return
	}
	names, _ := dir.Names()
	for _, name := range names {
		if r.budget > 0 {
			_ = r.remove(dir, name, depth)
		}
	}
}
