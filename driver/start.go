package driver

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver/sibling"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/policy"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/account"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// Start puts a checked bundle in the task's directory and then starts its process,
// if it has one. On failure nothing is left running, since Nomad does not destroy
// a task that did not start. The error is a *RecoverableError unless the job is at
// fault.
func (d *Driver) Start(ctx context.Context, spec TaskSpec) (handle Handle, err error) {
	d.startNode()
	began := time.Now()
	defer func() {
		if err != nil || !spec.Config.HasProcess() {
			// At the task's end, Nomad's log collector waits seconds for a pipe that
			// nobody has ever opened.
			holdLogs(spec)()
		}
		// A fault of the node can take any form, so it is the job's mistakes that are marked.
		if err != nil && !errfix.IsJobError(err) {
			err = &RecoverableError{err}
		}
	}()

	// 1. Mount secrets/ if a reboot has lost it. This cannot wait, since Nomad may
	// be writing there and starting siblings.
	if err := sibling.Remount(spec.AllocDir, spec.Name, spec.Config.Deliver); err != nil {
		return Handle{}, err
	}

	// 2. Decide what the job may have.
	grant, user, proxy, err := d.authorize(spec)
	if err != nil {
		return Handle{}, err
	}
	spec.Env = policy.TaskEnv(d.config, spec.Env, os.Getenv)
	stored, err := d.newHandleState(spec, user, proxy)
	if err != nil {
		return Handle{}, err
	}
	t := d.newTask(spec.ID, stored)
	t.takeSlot(spec.Env)

	// 3. Take the task's slot in state_dir, and end what an earlier start left.
	unlock, err := d.node.Store.Lock(ctx, t.slot)
	if err != nil {
		return Handle{}, err
	}
	defer unlock()
	if leftovers, _ := t.slot.RunDirs(); len(leftovers) > 0 {
		defer holdLogs(spec)() // the process that is about to end has the same pipes
	}
	if err := d.cleanUpPreviousStart(t); err != nil {
		return Handle{}, err
	}

	// 4. Assemble the task.
	if t.record, err = state.Open(t.slot, t.origin, t.logger); err != nil {
		return Handle{}, err
	}
	t.record.SetTokens(state.Tokens{Consul: policy.TaskToken(spec.Env, t.sidecarToken()), Nomad: spec.Env["NOMAD_TOKEN"]})
	d.assemble(t, grant, nil)
	// Nothing shows which of two tasks Nomad gave the user to, so this is not fatal.
	if holder := d.tasks.claimUser(t); holder != nil {
		return Handle{}, fmt.Errorf("user %q is in use by task %q of allocation %s; remove user from any job that names it. If none does, Nomad has handed it out twice, and a new allocation gets another",
			user.Name, holder.Name, holder.AllocID)
	}
	defer func() {
		if err != nil {
			d.rollBackStart(t)
		}
	}()

	// 5. Get a bundle, and write it for the task and its siblings. The shim loads meanwhile.
	var waiting *shim.Waiting
	if spec.Config.HasProcess() {
		if waiting, err = shim.Fork(spec.AllocID, spec.AllocDir, spec.Name); err != nil {
			return Handle{}, err
		}
		defer waiting.Abandon()
	}
	bundle, err := d.obtainBundle(ctx, t, grant)
	if err != nil {
		return Handle{}, err
	}
	if err := d.openSiblings(ctx, t); err != nil {
		return Handle{}, err
	}
	if err := t.rotator.Publish(bundle); err != nil {
		return Handle{}, err
	}

	// 6. Give the user what Nomad has written, and what the last allocation has left.
	shared, err := d.handOverFiles(ctx, t)
	if err != nil {
		return Handle{}, err
	}
	if shared && user.Dynamic {
		user.Groups = append(user.Groups, account.SharedGroup(spec.AllocID))
	}

	// 7 and 8. Get the proxy's first snapshot, and start the proxy and the process.
	d.updateProxies(ctx, t)
	if err := d.startProcess(ctx, t, waiting, spec, user, bundle); err != nil {
		return Handle{}, err
	}
	t.StartedAt = time.Now()
	handle, err = encodeHandle(t.id, t.handleState)
	// If the caller has gone, nobody would ever get the handle.
	if err = cmp.Or(err, ctx.Err()); err != nil {
		return Handle{}, err
	}
	if err := d.register(t); err != nil {
		return Handle{}, err
	}
	d.node.Metrics.ObserveStart(time.Since(began))
	return handle, nil
}

// holdLogs keeps the task's log pipes open until release. Nomad's collector
// reads a pipe only until its last writer closes it.
func holdLogs(spec TaskSpec) (release func()) {
	var logs []*os.File
	for _, path := range []string{spec.StdoutPath, spec.StderrPath} {
		if log, err := taskfs.OpenLog(path); err == nil {
			logs = append(logs, log)
		}
	}
	return func() {
		for _, log := range logs {
			_ = log.Close() // nothing was written
		}
	}
}

// cleanUpPreviousStart is needed because Nomad simply starts a task again if the
// plugin or the client died before it had a handle.
func (d *Driver) cleanUpPreviousStart(t *task) error {
	if err := state.MakeDir(d.config.StateDir); err != nil {
		return err
	}
	if earlier := d.tasks.in(t.slot); earlier != nil && earlier.id == t.id && !earlier.ended() {
		return fmt.Errorf("task %s is already running", t.id)
	}
	return d.evict(t.slot)
}

func (d *Driver) obtainBundle(ctx context.Context, t *task, grant policy.Grant) (*identity.Bundle, error) {
	ctx, cancel := d.untilClose(ctx)
	defer cancel()
	bundle, err := t.rotator.Obtain(ctx, d.config.StartTimeout)
	if issuer.IsRefused(err) && !issuer.IsNodeFault(err) {
		if grant.TokenWithheld() {
			err = fmt.Errorf("%w; a rule grants this service, but lends the plugin's token to a proxy only with allow_proxy = true in the plugin's config", err)
		}
		err = errfix.JobErrorf("%w", err)
	}
	return bundle, err
}

// openSiblings prepares the directories of the tasks that t delivers to.
func (d *Driver) openSiblings(ctx context.Context, t *task) error {
	for _, block := range t.Config.Deliver {
		if d.tasks.in(d.node.Store.Slot(t.AllocID, block.Task)) != nil {
			return errfix.JobErrorf("deliver to task %q: it has a certificate of its own; remove the deliver block", block.Task)
		}
	}
	if err := t.siblings.Open(); err != nil {
		return err
	}
	t.siblings.Check(ctx)
	return nil
}

// rollBackStart undoes a start that failed. The record stays, so that the next
// attempt needs no new certificate.
func (d *Driver) rollBackStart(t *task) {
	if err := t.program.Destroy(); err != nil {
		t.logger.Error("cannot end the process of a failed start", "error", err)
	}
	if t.record.Current() != nil {
		t.record.MarkStopped()
	}
	t.siblings.Close()
	d.release(t)
}
