package taskfs

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"time"

	"golang.org/x/sys/unix"
)

// MaxWalkDepth bounds the descriptors that a walk holds.
const MaxWalkDepth = 256

// Entry is something that a walk has found.
type Entry struct {
	Info

	Name string
	// Depth is 1 for the entries of the directory where the walk began.
	Depth int
	// Type is the kernel's, such as unix.S_IFDIR.
	Type uint32
}

// Change is what an entry should become. The zero value leaves it as it is.
type Change struct {
	Owner *Owner
	// AddPerm applies to a directory whose owner changes.
	AddPerm fs.FileMode
	// Skip leaves out what is beneath the entry.
	Skip bool
}

// Chown changes owners in trees that tasks may be changing meanwhile. It follows no
// link and enters no mount, and changes a file that has several names only when it has
// seen them all. Use one value for trees whose files may be linked to each other.
type Chown struct {
	// TooDeep counts the directories that were not entered, at MaxWalkDepth.
	TooDeep int

	// links holds the names that each file with several has been seen under.
	links map[inode]map[link]bool
	// linksSince is when we met the first such file.
	linksSince time.Time
}

type inode struct{ device, number uint64 }

// ctimeTick is more than the kernel's tick, by which a file's ctime may lag.
const ctimeTick = 20 * time.Millisecond

type link struct {
	parent uint64
	name   string
}

// Walk applies rule to all that is beneath dir.
func (c *Chown) Walk(ctx context.Context, dir *Dir, rule func(Entry) Change) error {
	return c.walk(ctx, dir.held, 1, rule)
}

func (c *Chown) walk(ctx context.Context, dir PathFD, depth int, rule func(Entry) Change) error {
	for name, err := range dir.names() {
		if err = cmp.Or(err, ctx.Err()); err == nil {
			err = c.visit(ctx, dir, name, depth, rule)
		}
		if unlessGone(err) != nil {
			return err
		}
	}
	return nil
}

func (c *Chown) visit(ctx context.Context, parent PathFD, name string, depth int, rule func(Entry) Change) error {
	held, err := parent.entry(name, 0)
	if err != nil {
		return err
	}
	defer held.close()
	if isMountPoint(held, parent) {
		return nil
	}
	entry := Entry{Info: infoOf(&held.Stat), Name: name, Depth: depth, Type: held.Stat.Mode & unix.S_IFMT}
	change := rule(entry)
	if change.Owner != nil && *change.Owner != entry.Owner && (held.IsDir() || c.hasSeenEveryName(held, parent, name)) {
		if err := apply(held, change); err != nil {
			return &fs.PathError{Op: "change the owner of", Path: held.Path, Err: err}
		}
	}
	switch {
	case !held.IsDir() || change.Skip:
		return nil
	case depth == MaxWalkDepth:
		c.TooDeep++
		return nil
	default:
		return c.walk(ctx, held, depth+1, rule)
	}
}

func apply(held PathFD, change Change) error {
	if perm := held.Stat.Mode &^ unix.S_IFMT; held.IsDir() && perm|uint32(change.AddPerm) != perm {
		// The mode goes first, since the owner is what tells a later walk that all is done.
		if err := unix.Chmod(held.ProcPath(), perm|uint32(change.AddPerm)); err != nil {
			return err
		}
	}
	return unix.Fchownat(held.FD, "", change.Owner.UID, change.Owner.GID, unix.AT_EMPTY_PATH)
}

// isMountPoint knows a bind mount from the same file system only from Linux 5.8 on.
func isMountPoint(held, parent PathFD) bool {
	var st unix.Statx_t
	return held.Stat.Dev != parent.Stat.Dev ||
		unix.Statx(held.FD, "", unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW, 0, &st) == nil && st.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
}

// hasSeenEveryName reports whether the file has no name outside the trees.
func (c *Chown) hasSeenEveryName(held, parent PathFD, name string) bool {
	if held.Stat.Nlink > 1 && c.links == nil {
		c.links, c.linksSince = map[inode]map[link]bool{}, time.Now()
		time.Sleep(ctimeTick)
	}
	// A task could have removed its own link after we opened it, leaving one outside.
	var now unix.Stat_t
	if unix.Fstatat(parent.FD, name, &now, unix.AT_SYMLINK_NOFOLLOW) != nil ||
		now.Ino != held.Stat.Ino || now.Nlink != held.Stat.Nlink || now.Ctim != held.Stat.Ctim {
		return false
	}
	if now.Nlink == 1 {
		return true
	}
	// A rename changes the file's ctime, and could have us count one name twice.
	if time.Unix(now.Ctim.Unix()).After(c.linksSince) {
		return false
	}
	id := inode{now.Dev, now.Ino}
	if c.links[id] == nil {
		c.links[id] = map[link]bool{}
	}
	c.links[id][link{parent.Stat.Ino, name}] = true
	return len(c.links[id]) == int(now.Nlink)
}

func unlessGone(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
