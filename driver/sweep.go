package driver

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver/sibling"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const sweepInterval = 5 * time.Second

// sweep removes the records of allocations that Nomad has collected, which no
// call tells a driver.
func (d *Driver) sweep(ctx context.Context) {
	for wait.Sleep(ctx, d.ticker.Next(sweepInterval)) {
		if state.CheckDir(d.config.StateDir, os.Geteuid()) == nil {
			d.sweepOnce(ctx)
		}
	}
}

func (d *Driver) sweepOnce(ctx context.Context) {
	slots, err := state.Slots(d.config.StateDir)
	if err != nil {
		d.logger.Warn("cannot look for old records", "error", err)
	}
	// A task that Nomad waits for is Nomad's to end, whatever became of its directory.
	inUse := map[state.Slot]bool{}
	for _, t := range d.tasks.all() {
		inUse[t.slot] = t.awaited.Load() && !t.ended()
	}
	for _, slot := range slots {
		if inUse[slot] {
			continue
		}
		allocDir, known := d.allocDirOf(slot)
		if !known {
			continue
		}
		if err := sibling.Sweep(allocDir); err != nil {
			d.logger.Debug("cannot remove a mount from a collected allocation", "alloc_dir", allocDir, "error", err)
		}
		if _, err := os.Lstat(allocDir); !errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err := d.discard(ctx, slot); err != nil && ctx.Err() == nil {
			d.logger.Warn("cannot remove the record of a collected allocation", "alloc_dir", allocDir, "error", err)
		}
	}
}

// allocDirOf reports false for a slot that is being worked on, and for one where
// nothing says whose it is. A start of its task will replace that one.
func (d *Driver) allocDirOf(slot state.Slot) (allocDir string, known bool) {
	unlock, _ := d.tasks.tryLock(slot)
	if unlock == nil {
		return "", false
	}
	defer unlock()
	if t := d.tasks.in(slot); t != nil {
		return t.AllocDir, true
	}
	allocDir, err := slot.AllocDir()
	return allocDir, err == nil
}

// discard removes a slot, and any process that a start left there without
// Nomad's knowledge.
func (d *Driver) discard(ctx context.Context, slot state.Slot) error {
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
	d.tasks.forgetEnd(slot)
	return slot.Remove()
}
