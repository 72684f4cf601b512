package node

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"slices"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/node/leftover"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
)

// CollectGarbage removes the records and mounts of allocations that Nomad has collected.
// Run calls it on a timer, because Nomad does not tell a driver.
func (n *Node) CollectGarbage(ctx context.Context, tasks Tasks) {
	if state.CheckDir(n.Config.StateDir, os.Geteuid()) != nil {
		return
	}
	slots, err := state.Slots(n.Config.StateDir)
	if err != nil {
		n.logger.Warn("cannot look for old records", "error", err)
	}
	collected := map[state.Slot]string{}
	for _, slot := range slots {
		// A task that Nomad waits for is Nomad's to end, whatever became of its directory.
		if tasks.InUse(slot) {
			continue
		}
		if allocDir, known := n.Store.AllocDir(slot); known && leftover.IsCollected(allocDir) {
			collected[slot] = allocDir
		}
	}
	if err := leftover.Remove(slices.Collect(maps.Values(collected))...); err != nil {
		n.logger.Debug("cannot remove a mount of a collected allocation", "error", err)
	}
	for slot, allocDir := range collected {
		n.removeRecordIfGone(ctx, slot, allocDir, tasks)
	}
}

func (n *Node) removeRecordIfGone(ctx context.Context, slot state.Slot, allocDir string, tasks Tasks) {
	if _, err := os.Lstat(allocDir); !errors.Is(err, fs.ErrNotExist) {
		return
	}
	unlock, err := n.Store.Lock(ctx, slot)
	if err != nil {
		return
	}
	defer unlock()
	if err = tasks.Evict(slot); err == nil {
		err = n.Store.Remove(slot)
	}
	if err != nil && ctx.Err() == nil {
		n.logger.Warn("cannot remove the record of a collected allocation", "alloc_dir", allocDir, "error", err)
	}
}
