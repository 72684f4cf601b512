package certdir

import (
	"errors"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

const (
	// A replaced bundle stays for readers that resolved ..data just before the
	// switch. The first Publish after retiredGracePeriod deletes it.
	retiredGracePeriod = 10 * time.Second
	maxRetired         = 3

	// reserveFile holds the space for the next bundle, so that a task which fills
	// its secrets/ still gets renewals.
	reserveFile = "..reserve"
	// growthPages allows for a next bundle with a longer chain and one more root.
	growthPages = 2
)

type retiredDir struct {
	name string
	at   time.Time
}

func isFull(err error) bool {
	return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
}

func (d *Dir) retire(name string) {
	d.retired = append(d.retired, retiredDir{name: name, at: time.Now()})
	d.retired = d.retired[max(0, len(d.retired)-maxRetired):]
}

// cleanUp is best effort: the task has its files either way, and the next Publish
// tries again.
func (d *Dir) cleanUp(tls *taskfs.Dir, current string) {
	d.retired = slices.DeleteFunc(d.retired, func(bundle retiredDir) bool { return time.Since(bundle.at) > retiredGracePeriod })
	d.discardUnused(tls, current)

	size := d.reserveSize()
	if info, err := tls.Stat(reserveFile); err == nil && info.Size >= int64(size) {
		return
	}
	d.beforeStep()
	if tls.Discard(reserveFile, d.Owner.UID) == nil {
		// Where it does not all fit, the part that does is worth keeping.
		_ = tls.Create(reserveFile, make([]byte, size), d.Owner, publicPerms)
	}
}

// makeRoom deletes everything but the current bundle.
func (d *Dir) makeRoom(tls *taskfs.Dir, current string) {
	d.retired = nil
	d.discardUnused(tls, current)
	d.beforeStep()
	_ = tls.Discard(reserveFile, d.Owner.UID)
}

// discardUnused deletes old bundles, and whatever a crash or a failure left.
func (d *Dir) discardUnused(tls *taskfs.Dir, current string) {
	names, _ := tls.Names()
	for _, name := range names {
		inUse := name == current || slices.ContainsFunc(d.retired, func(bundle retiredDir) bool { return bundle.name == name })
		if !inUse && strings.HasPrefix(name, taskfs.ScratchPrefix) {
			d.beforeStep()
			_ = tls.Discard(name, d.Owner.UID)
		}
	}
}

// reserveSize counts whole pages, as tmpfs does.
func (d *Dir) reserveSize() int {
	pageSize, pages := os.Getpagesize(), growthPages
	for _, file := range d.files {
		pages += (len(file.data) + pageSize - 1) / pageSize
	}
	return pages * pageSize
}
