package sibling

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	minRetry = 250 * time.Millisecond
	maxRetry = 5 * time.Minute

	// How long the agent may be out of reach before the user hears of it.
	startGracePeriod    = 3 * time.Second
	recoveryGracePeriod = 2 * time.Minute

	// appearTimeout is how long a sibling may take to appear, where Nomad does
	// not tell us the group's tasks.
	appearTimeout = 30 * time.Second
	// appearPollInterval is short, since a task that appears is about to start.
	appearPollInterval = 200 * time.Millisecond
)

// Check asks Nomad about the group before the first Publish, so that no key goes
// to a mistyped name, and so that the user hears of a wrong lifecycle however
// soon the supplier ends. If Nomad does not answer, Watch asks again.
func (g *Group) Check(ctx context.Context) {
	if g.hasUnseen() || slices.ContainsFunc(g.siblings, func(s *Sibling) bool { return s.firstDelivery }) {
		g.lookUpTasks(ctx)
	}
}

// Watch tells the user now of what would otherwise show at the first renewal:
// an agent out of reach, a missing policy, a mistyped name, a lifecycle that
// cannot work. It returns when it has no more to check, or when ctx ends.
func (g *Group) Watch(ctx context.Context) {
	if len(g.siblings) == 0 {
		return
	}
	g.started.Store(true)
	var checks sync.WaitGroup
	defer checks.Wait()
	if slices.ContainsFunc(g.siblings, func(s *Sibling) bool { return s.block.Modes().Reloads() }) {
		checks.Go(func() { g.checkReloads(ctx) })
	}
	checks.Go(func() { g.watchUnseen(ctx) })

	advised := false
	retry(ctx, func(waited time.Duration) bool {
		final := g.lookUpTasks(ctx)
		tooLong := waited >= g.gracePeriod()
		if (final || tooLong) && !advised && !g.jobRead.Load() && ctx.Err() == nil {
			advised = true
			g.checkStartOrder()
		}
		return final || tooLong && !g.hasUnseen()
	})
}

func (g *Group) gracePeriod() time.Duration {
	if g.recovered {
		return recoveryGracePeriod
	}
	return startGracePeriod
}

// retry calls done, ever less often, until it returns true or ctx ends.
func retry(ctx context.Context, done func(waited time.Duration) bool) {
	start := time.Now()
	for failures := 1; !done(time.Since(start)); failures++ {
		if !wait.Sleep(ctx, wait.Backoff(failures, minRetry, maxRetry)) {
			return
		}
	}
}

func (g *Group) checkReloads(ctx context.Context) {
	warned := false
	retry(ctx, func(waited time.Duration) bool {
		err := g.agent.checkReloads(ctx)
		switch {
		case ctx.Err() != nil:
		case err == nil && warned:
			g.warn("Siblings can now be reloaded")
		case err != nil && !warned && (errors.Is(err, errDenied) || waited >= g.gracePeriod()):
			warned = true
			g.warn("Siblings will get renewed files but cannot be reloaded: %v", err)
		}
		return err == nil
	})
}

// lookUpTasks finds out which of the siblings' names are tasks of the group. It
// reports whether asking again would be of no use.
func (g *Group) lookUpTasks(ctx context.Context) (final bool) {
	if g.jobRead.Load() {
		return true
	}
	group, err := g.agent.jobGroup(ctx)
	if group != nil {
		g.jobRead.Store(true)
		g.checkJob(group)
		return true
	}
	final = err == nil || errors.Is(err, errDenied)
	for _, sibling := range g.siblings {
		if !sibling.notSeenInJob() {
			continue
		}
		switch exists, err := g.agent.hasTask(ctx, sibling.Name()); {
		case err != nil:
			return final && errors.Is(err, errDenied)
		case exists:
			sibling.confirm(&api.Task{})
		default:
			sibling.stopUnknownTask()
		}
	}
	return final
}

// warnIfNew is silent for a recovered task, whose user has been warned already.
func (g *Group) warnIfNew(format string, args ...any) {
	if !g.recovered {
		g.warn(format, args...)
	}
}

func (g *Group) checkJob(group *api.TaskGroup) {
	own := taskNamed(group, g.supplier.Name)
	if own == nil {
		return
	}
	if problem := lifecycleProblem(own, g.supplier.Config); problem != "" {
		g.warnIfNew("%s", problem)
	}
	for _, sibling := range g.siblings {
		if task := taskNamed(group, sibling.Name()); task == nil {
			sibling.stopUnknownTask()
		} else {
			sibling.confirm(task)
		}
	}
}

// confirm takes note of what the job says of the sibling.
func (s *Sibling) confirm(task *api.Task) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return
	}
	s.inJob = true
	switch {
	case task.Driver == nomad.DriverName:
		s.closed = true
		s.group.warn(hasOwnCertificate, s.Name())
		return
	case isPrestart(task):
		s.group.warnIfNew(startsTooSoon, s.Name())
	}
	if task.Resources != nil && task.Resources.SecretsMB != nil && *task.Resources.SecretsMB > secretsSizeMiB {
		if err := s.taskDir.resize(*task.Resources.SecretsMB); err != nil {
			s.group.warn("Cannot give task %q the space of its resources.secrets: %v", s.Name(), err)
		}
	}
}

// checkStartOrder infers a wrong lifecycle from what Nomad did on disk.
func (g *Group) checkStartOrder() {
	for _, sibling := range g.siblings {
		if sibling.firstDelivery && sibling.built {
			g.warnIfNew("Task %q started before its certificate was written; %s, and make that one a main task", sibling.Name(), lifecycleFix)
		}
	}
}

// watchUnseen withholds the files of each name that is not known to be a
// task's after appearTimeout, and releases them if it turns out to be one.
func (g *Group) watchUnseen(ctx context.Context) {
	for began := time.Now(); ; {
		waiting := false
		for _, sibling := range g.siblings {
			if !sibling.notSeenInJob() {
				sibling.release()
				continue
			}
			waiting = true
			if time.Since(began) >= appearTimeout && sibling.withhold() == nil {
				sibling.reportUnseen()
			}
		}
		if !waiting || !wait.Sleep(ctx, appearPollInterval) {
			return
		}
	}
}
