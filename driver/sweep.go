package driver

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/pace"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/record"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/sibling"
)

const sweepInterval = 5 * time.Second

// sweep removes the records of allocations that Nomad has collected, which no
// call tells a driver, and keeps an eye on state_dir.
func (d *Driver) sweep(ctx context.Context) {
	// allocDirs spares each pass the reading of every stopped task's record.
	allocDirs := map[record.Slot]string{}
	for pace.Sleep(ctx, sweepInterval) {
		err := record.MakeDir(d.config.StateDir)
		d.health.setStateDir(err)
		if err == nil {
			allocDirs = d.sweepOnce(ctx, allocDirs)
		}
	}
}

func (d *Driver) sweepOnce(ctx context.Context, known map[record.Slot]string) map[record.Slot]string {
	slots, err := record.Slots(d.config.StateDir)
	if err != nil {
		d.logger.Warn("cannot look for old records", "error", err)
	}
	listed := map[record.Slot]bool{}
	for _, slot := range slots {
		listed[slot] = true
	}
	// A task that Nomad waits for is Nomad's to end, whatever became of its directory.
	inUse := map[record.Slot]bool{}
	for _, t := range d.tasks.all() {
		inUse[t.slot] = t.awaited.Load() && !t.ended()
		// The record has the only copy of the task's tokens that outlives us.
		if !listed[t.slot] && !t.ended() {
			t.rotator.SaveAgain()
		}
	}

	allocDirs := map[record.Slot]string{}
	for _, slot := range slots {
		if inUse[slot] {
			continue
		}
		allocDir, ok := known[slot]
		if !ok {
			summary, err := slot.Summary()
			if err != nil {
				continue // nothing says whose it is; a start of its task will replace it
			}
			allocDir = summary.AllocDir
		}
		if err := sibling.Sweep(allocDir); err != nil {
			d.logger.Debug("cannot remove a mount from a collected allocation", "alloc_dir", allocDir, "error", err)
		}
		if _, err := os.Lstat(allocDir); !errors.Is(err, fs.ErrNotExist) {
			allocDirs[slot] = allocDir
		} else if err := d.discard(ctx, slot); err != nil && ctx.Err() == nil {
			d.logger.Warn("cannot remove the record of a collected allocation", "alloc_dir", allocDir, "error", err)
		}
	}
	return allocDirs
}

// discard removes a slot, and any process that a start left there without
// Nomad's knowledge.
func (d *Driver) discard(ctx context.Context, slot record.Slot) error {
	unlock, err := d.tasks.lock(ctx, slot)
	if err != nil {
		return err
	}
	defer unlock()
	if t := d.tasks.in(slot); t != nil {
		if err := d.destroy(t); err != nil {
			return err
		}
	}
	if err := reap(slot); err != nil {
		return err
	}
	return slot.Remove()
}
