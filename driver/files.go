package driver

import (
	"context"
	"fmt"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/handover"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// slowHandover is how long a change of owners may take before an event explains it.
const slowHandover = time.Second

// runsAsDynamicUser is false for a task that has such a user but no command.
func (s handleState) runsAsDynamicUser() bool { return s.DynamicUser && s.Config.Command != "" }

func (s handleState) handoverTask() handover.Task {
	return handover.Task{Task: s.Task, UID: s.UID, BootID: s.BootID}
}

// handOverFiles makes the task's files its user's, and reports whether the allocation
// has a shared group.
func (d *Driver) handOverFiles(ctx context.Context, t *task) (shared bool, err error) {
	ctx, cancel := d.untilClose(ctx)
	defer cancel()
	if t.runsAsDynamicUser() {
		if err := d.changeOwners(ctx, t); err != nil {
			return false, err
		}
	}
	return handover.Share(ctx, t.Task)
}

func (d *Driver) changeOwners(ctx context.Context, t *task) error {
	explain := time.AfterFunc(slowHandover, func() {
		t.event("Giving the task's files to its new user, which takes longer the more files a sticky disk or an artifact has; a volume needs no such wait")
	})
	defer explain.Stop()
	unlock, err := d.lockSharedDir(ctx, t.AllocID)
	if err != nil {
		return err
	}
	defer unlock()
	result, err := handover.Run(ctx, t.handoverTask())
	if result.TooDeep > 0 {
		t.event(fmt.Sprintf("Files more than %d directories deep have kept their old owner; keep such a tree on a volume", taskfs.MaxWalkDepth))
	}
	return err
}

// lockSharedDir takes the lock of a slot that no task has, since none can be called "alloc".
func (d *Driver) lockSharedDir(ctx context.Context, allocID string) (unlock func(), err error) {
	return d.node.Store.Lock(ctx, d.node.Store.Slot(allocID, "alloc"))
}

// adoptFiles lets a task that an earlier release started keep its sticky disk too.
func (d *Driver) adoptFiles(stored handleState) {
	if !stored.runsAsDynamicUser() {
		return
	}
	if err := handover.Adopt(stored.handoverTask()); err != nil {
		d.logger.Warn("cannot note who owns a task's files", "alloc_id", stored.AllocID, "task", stored.Name, "error", err)
	}
}

// markOwner is for a task that has ended, and may have emptied its local/.
func (t *task) markOwner() {
	if !t.runsAsDynamicUser() {
		return
	}
	if err := handover.Mark(t.handoverTask()); err != nil {
		t.logger.Warn("cannot note who owns a task's files", "error", err)
	}
}

// shareAgain is for a recovered task. A client that restarts resets the modes in alloc/
// after it has recovered the task, and before it waits for it.
func (d *Driver) shareAgain(t *task) {
	if !t.runsAsDynamicUser() {
		return
	}
	if _, err := handover.Share(d.ctx, t.Task); err != nil {
		t.logger.Warn("the group's tasks may be unable to write each other's new files", "error", err)
	}
}
