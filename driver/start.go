package driver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver/certdir"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver/sibling"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/policy"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// Start puts a checked set in the task's directory and then starts its process,
// if it has one. On failure nothing is left running, since Nomad does not
// destroy a task that did not start. The error is a *RecoverableError unless
// the job is at fault.
func (d *Driver) Start(ctx context.Context, spec TaskSpec) (Handle, error) {
	handle, err := d.start(ctx, spec)
	if err != nil || spec.Config.Command == "" {
		// Nomad's log collector waits seconds, at the task's end, for a pipe that
		// nobody has ever opened.
		holdLogs(spec)()
	}
	return handle, markRecoverable(err)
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

func (d *Driver) start(ctx context.Context, spec TaskSpec) (Handle, error) {
	d.serve()
	began := time.Now()

	// This comes first, since Nomad may be writing secrets there and starting siblings.
	if err := sibling.Remount(spec.AllocDir, spec.Name, spec.Config.Deliver); err != nil {
		return Handle{}, err
	}
	grant, user, err := d.permit(spec)
	if err != nil {
		return Handle{}, err
	}
	bootID, err := shim.ReadBootID()
	if err != nil {
		return Handle{}, err
	}
	t := d.newTask(spec.ID, handleState{
		AllocID: spec.AllocID, Name: spec.Name, Group: spec.Group,
		Namespace: spec.Namespace, JobID: spec.JobID, ParentJobID: spec.ParentJobID, JobName: spec.JobName,
		Config: spec.Config, AllocDir: spec.AllocDir, StderrPath: spec.StderrPath,
		UID: user.UID, GID: user.GID, DynamicUser: user.Dynamic,
		StateDir: d.config.StateDir, BootID: bootID,
	})
	t.Config.Args = nil // they may hold a secret, and only this start needs them

	unlock, err := d.tasks.lock(ctx, t.slot)
	if err != nil {
		return Handle{}, err
	}
	defer unlock()
	if leftovers, _ := t.slot.RunDirs(); len(leftovers) > 0 {
		// A start that Nomad repeats has the same pipes as the process we are about to end.
		defer holdLogs(spec)()
	}
	if err := d.vacate(t); err != nil {
		return Handle{}, err
	}
	// Nothing shows which of two tasks Nomad gave the user to, so this is not fatal.
	if holder := d.tasks.claimUser(t); holder != nil {
		return Handle{}, fmt.Errorf("user %q is in use by task %q of allocation %s; remove user from whichever job names it, so that Nomad picks another",
			user.Name, holder.Name, holder.AllocID)
	}

	spec.Env = policy.TaskEnv(d.config, spec.Env, os.Getenv)
	handle, err := d.bringUp(ctx, t, spec, grant, user)
	if err != nil {
		d.abandon(t)
		return Handle{}, err
	}
	d.metrics.ObserveStart(time.Since(began))
	return handle, nil
}

// vacate ends whatever an earlier start of the same task left: Nomad starts it
// anew, without a word, if the plugin or the client died before it had a handle.
func (d *Driver) vacate(t *task) error {
	if err := state.MakeDir(d.config.StateDir); err != nil {
		return err
	}
	if earlier := d.tasks.in(t.slot); earlier != nil {
		if earlier.id == t.id && !earlier.ended() {
			return fmt.Errorf("task %s is already running", t.id)
		}
		if err := d.destroy(earlier); err != nil {
			return err
		}
	}
	return reap(t.slot)
}

func (d *Driver) bringUp(ctx context.Context, t *task, spec TaskSpec, grant policy.Grant, user policy.User) (Handle, error) {
	rec, err := t.loadRecord()
	if err != nil {
		return Handle{}, err
	}
	rec.ConsulToken, rec.NomadToken = policy.TaskToken(spec.Env), spec.Env["NOMAD_TOKEN"]
	issuer := d.newIssuer(grant, rec.ConsulToken)

	stored := stillServes(rec.Current, grant)
	if !stored {
		if rec.Current, err = d.firstSet(ctx, t, issuer); err != nil {
			return Handle{}, err
		}
	}
	// A new process loads the set on disk. Siblings may be running, and are
	// still owed whatever they were owed.
	delete(rec.Notified, t.Name)

	if err := d.openSiblings(ctx, t, rec); err != nil {
		return Handle{}, err
	}
	t.rotator = d.newRotator(t, rec, issuer, nil)
	if stored {
		t.rotator.CatchUp(ctx)
	}
	if err := t.rotator.Prepare(); err != nil {
		return Handle{}, err
	}

	if t.Config.Command != "" {
		if t.process, err = shim.Start(ctx, t.slot.RunDir(t.id), d.processSpec(spec, user, rec.Current)); err != nil {
			return Handle{}, err
		}
		t.Shim = new(t.process.Ref())
	}
	t.StartedAt = time.Now()
	handle, err := encodeHandle(t.id, t.handleState)
	// If the caller has gone, nobody would ever get the handle.
	if err = cmp.Or(err, ctx.Err()); err != nil {
		return Handle{}, err
	}
	return handle, d.admit(t)
}

// loadRecord returns the task's record, or an empty one. It fails only if the
// record may be whole, and a later attempt may read it.
func (t *task) loadRecord() (*state.Record, error) {
	rec, err := t.slot.Load()
	if err == nil || isShortage(err) {
		return rec, err
	}
	if !errors.Is(err, fs.ErrNotExist) {
		t.logger.Warn("replacing a record that cannot be read", "error", err)
	}
	return emptyRecord(), nil
}

func emptyRecord() *state.Record { return &state.Record{ConsulToken: policy.TaskToken(nil)} }

// stillServes reports whether a set from the record is good for another start.
// It asks nobody, so a restart does not depend on Consul.
func stillServes(bundle *identity.Bundle, grant policy.Grant) bool {
	if bundle == nil {
		return false
	}
	want, err := grant.Spec(bundle.ID().Datacenter, bundle.Roots().TrustDomain())
	return err == nil && bundle.Matches(want) == nil && bundle.ValidAt(time.Now()) == nil
}

func (d *Driver) processSpec(spec TaskSpec, user policy.User, bundle *identity.Bundle) shim.Spec {
	secretsDir := cmp.Or(spec.Env["NOMAD_SECRETS_DIR"], filepath.Join(spec.AllocDir, spec.Name, "secrets"))
	env := map[string]string{}
	maps.Copy(env, spec.Env)
	maps.Copy(env, certdir.Env(secretsDir, bundle, spec.Config.PKCS12 != nil))

	return shim.Spec{
		AllocID: spec.AllocID, Task: spec.Name, AllocDir: spec.AllocDir,
		Command: spec.Config.Command, Args: spec.Config.Args, Env: env, WorkDir: spec.Config.WorkDir,
		StdoutPath: spec.StdoutPath, StderrPath: spec.StderrPath,
		User:             sandbox.User{Name: user.Name, Home: user.Home, UID: user.UID, GID: user.GID, Groups: user.Groups},
		LowPorts:         d.config.AllowLowPorts,
		NetworkNamespace: spec.NetworkNamespace,
		DNS:              (*sandbox.DNS)(spec.DNS),
		Resources:        cgroup.Resources(spec.Resources),
		Landlock:         d.config.Sandbox == config.SandboxLandlock,
		Unveil:           slices.Concat(d.config.UnveilPaths, spec.Config.Unveil),
		Hide:             d.secretPaths(),
	}
}

// secretPaths lists where the plugin's own secrets are.
func (d *Driver) secretPaths() []string {
	consul, nomad := d.config.Consul, d.config.Nomad
	paths := []string{d.config.StateDir, consul.TokenFile, consul.TLS.KeyFile, nomad.TokenFile, nomad.TLS.KeyFile}
	if consul.ServerTLS != nil {
		paths = append(paths, consul.ServerTLS.KeyFile)
	}
	return slices.DeleteFunc(paths, func(path string) bool { return path == "" })
}

// abandon undoes a start that failed. The record stays, to spare the next
// attempt a certificate.
func (d *Driver) abandon(t *task) {
	if t.process != nil {
		if err := t.process.Destroy(); err != nil {
			t.logger.Error("cannot end the process of a failed start", "error", err)
		}
	}
	if t.rotator != nil {
		t.rotator.MarkStopped()
	}
	if t.siblings != nil {
		t.siblings.Close()
	}
	d.tasks.releaseUser(t)
}
