package shim

import (
	"cmp"
	"context"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// reloadWatch finds out that a reload signal killed the task's process. The
// shim then starts another in its place, and does so for no other reason but a
// Restart. So the plugin notes which process it signals, and watches for a
// different one. That asks nothing of the shim, whichever build it is.
type reloadWatch struct {
	signalled wait.Signal

	mu   sync.Mutex
	note reloadNote // guarded by mu
}

// reloadNote is the content of reloadFile, which only the plugin uses.
type reloadNote struct {
	Version int `json:"version"`
	// PID is 0 until a signal is about to be sent.
	PID       int    `json:"pid"`
	StartTime uint64 `json:"start_time"`
	Died      bool   `json:"died,omitempty"`
}

const (
	reloadFile        = "reload.json"
	reloadNoteVersion = 1
)

// load takes over from an earlier plugin, which may have just sent a signal.
func (w *reloadWatch) load(dir protocol.Dir) {
	w.signalled = wait.NewSignal()
	var note reloadNote
	if dir.ReadJSON(reloadFile, &note) == nil && note.Version == reloadNoteVersion && note.PID > 1 {
		w.note = note
		w.signalled.Notify()
	}
}

func (w *reloadWatch) current() reloadNote {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.note
}

// remember notes the main process. If that fails, a death goes unnoticed until
// the next signal, which is better than no reload.
func (w *reloadWatch) remember(dir protocol.Dir, ref Ref) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.note.PID != 0 {
		return
	}
	processes, _ := ref.Processes()
	processes = slices.DeleteFunc(processes, func(p proc.Stat) bool { return p.Parent != ref.PID })
	if len(processes) == 0 {
		return
	}
	// The shim ends all else before it starts the main process, so that is the oldest.
	main := slices.MinFunc(processes, func(a, b proc.Stat) int {
		return cmp.Or(cmp.Compare(a.StartTime, b.StartTime), cmp.Compare(a.PID, b.PID))
	})
	w.note = reloadNote{Version: reloadNoteVersion, PID: main.PID, StartTime: main.StartTime}
	_ = dir.WriteJSON(reloadFile, w.note) // only a later plugin would miss it
}

// forget keeps a restart that was asked for from passing as a death.
func (w *reloadWatch) forget(dir protocol.Dir) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.note.PID != 0 && !w.note.Died {
		w.note = reloadNote{}
		_ = os.Remove(dir.Path(reloadFile)) // gone already if state_dir was emptied
	}
}

// confirm records the death of the noted process, unless that is known or forgotten.
func (w *reloadWatch) confirm(dir protocol.Dir, note reloadNote) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.note != note {
		return false
	}
	w.note.Died = true
	_ = dir.WriteJSON(reloadFile, w.note) // only a later plugin would miss it
	return true
}

// DiedOfReload reports whether AwaitReloadDeath has returned true for this
// shim, in this plugin or an earlier one.
func (p *Process) DiedOfReload() bool { return p.reloads.current().Died }

// AwaitReloadDeath returns true when a signal of Notify has killed the process
// and the shim has started it again. It does so once in a shim's life, and
// otherwise returns false when ctx or the task ends.
func (p *Process) AwaitReloadDeath(ctx context.Context) bool {
	const interval = 200 * time.Millisecond
	var until time.Time
	var tick <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return false
		case <-p.ended:
			return false
		case <-p.attached.Done():
			return false
		case <-p.reloads.signalled:
			until = time.Now().Add(protocol.SignalKillWindow + interval)
		case <-tick:
		}
		tick = time.After(interval)
		note := p.reloads.current()
		if note.PID == 0 || note.Died {
			tick = nil
			continue
		}
		switch state := proc.StateOf(note.PID, note.StartTime); {
		case state == proc.Alive && time.Now().After(until):
			tick = nil
		case state == proc.Gone && p.ping(ctx) == nil && p.reloads.confirm(p.dir, note):
			p.restarts.begin()()
			return true
		}
	}
}

// ping succeeds if the shim answers and has a main process.
func (p *Process) ping(ctx context.Context) error {
	return p.command(ctx, protocol.Request{Operation: protocol.OpSignal}, 0)
}
