package rotate

import (
	"context"
	"crypto/x509"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
)

const checkTimeout = 30 * time.Second

// server is a program under a reload_check. It serves its files unless it is stuck or down.
type server struct {
	stuckWith atomic.Pointer[identity.Bundle]
	down      atomic.Bool
	calls     atomic.Int64
}

func (s *server) check() *deliver.Check {
	return &deliver.Check{Timeout: checkTimeout, Served: func(_ context.Context, files *identity.Bundle) (*x509.Certificate, error) {
		if s.calls.Add(1); s.down.Load() {
			return nil, errDown
		}
		if stuck := s.stuckWith.Load(); stuck != nil {
			return stuck.Certificate(), nil
		}
		return files.Certificate(), nil
	}}
}

func (w *world) wantCheck(want state.CheckResult) {
	w.t.Helper()
	if status := w.status(); len(status.Programs) != 1 || status.Programs[0].Check != want || status.Failing != want.Failed() {
		w.t.Fatalf("status %+v, want the check to be %q", status, want)
	}
}

func TestProgramThatIgnoresItsReloadIsFoundOutAndNeverRestartedForIt(t *testing.T) {
	for mode, repeated := range map[config.ChangeMode]bool{signal: true, config.ChangeScript: true, restart: false, noop: false} {
		t.Run(string(mode), func(t *testing.T) {
			var s server
			inWorld(t, options{modes: config.Modes{Leaf: mode, Roots: restart}, check: s.check()}, func(t *testing.T, w *world) {
				w.wantCheck(state.CheckOK)
				old := w.disk()
				s.stuckWith.Store(old)
				w.renew()
				first := len(w.reloads())
				w.pass(checkTimeout - time.Second)
				w.wantCheck(state.CheckWaiting)
				w.pass(time.Second)
				w.wantCheck(state.CheckBehind)
				w.pass(time.Hour)
				if n := len(w.reloads()) - first; repeated && (n < 5 || n > 12) || !repeated && n > 0 {
					t.Errorf("%d more reloads in an hour", n)
				}
				if served := w.status().Programs[0].ServedSerial; served != old.Serial() {
					t.Errorf("the status says that it serves %s, want %s", served, old.Serial())
				}
				s.stuckWith.Store(nil)
				w.pass(maxServedPoll)
				w.wantCheck(state.CheckOK)
				w.wantEvents("fails its reload_check: it serves serial "+old.Serial(), "serves its current certificate again")
			})
		})
	}
}

func TestProgramThatFallsBehindLaterIsFoundOut(t *testing.T) {
	var s server
	inWorld(t, options{noReload: true, check: s.check()}, func(t *testing.T, w *world) {
		s.calls.Store(0)
		w.pass(time.Hour)
		if calls := s.calls.Load(); calls != 60 {
			t.Errorf("%d handshakes in an hour, want one a minute", calls)
		}
		s.stuckWith.Store(w.ca.Bundle("web"))
		w.pass(servedInterval + checkTimeout)
		w.wantCheck(state.CheckBehind)
	})
}

func TestProgramIsNotBehindWhileItsReloadWaits(t *testing.T) {
	var s server
	opts := thirdSlot
	opts.check, opts.slot = s.check(), 9
	inWorld(t, opts, func(_ *testing.T, w *world) {
		s.stuckWith.Store(w.disk())
		w.renew()
		w.pass(8*time.Minute + checkTimeout - time.Second)
		w.wantReloads(1)
		w.wantCheck(state.CheckWaiting)
		w.wantEvents()
	})
}

func TestProgramThatDoesNotAnswerFailsAndIsNotReloaded(t *testing.T) {
	var s server
	s.down.Store(true)
	inWorld(t, options{check: s.check()}, func(_ *testing.T, w *world) {
		w.pass(time.Hour)
		w.wantCheck(state.CheckUnanswered)
		w.wantReloads(0)
		w.wantEvents("connection refused; check reload_check.address")
	})
}

func TestSiblingIsCheckedOnlyOnceItHasRunForTheTimeout(t *testing.T) {
	var s server
	var started atomic.Pointer[time.Time]
	s.down.Store(true)
	started.Store(&time.Time{})
	check := s.check()
	check.StartedAt = func(context.Context) time.Time { return *started.Load() }
	inWorld(t, options{check: check}, func(_ *testing.T, w *world) {
		w.pass(time.Hour)
		started.Store(new(time.Now()))
		w.pass(checkTimeout - time.Second)
		w.wantCheck(state.CheckWaiting)
		w.pass(maxServedPoll + time.Second)
		w.wantCheck(state.CheckUnanswered)
		started.Store(&time.Time{})
		w.pass(checkTimeout + maxServedPoll)
		w.wantCheck(state.CheckWaiting)
	})
}

func TestFailedRepeatOfAReloadSendsNoFurtherEvent(t *testing.T) {
	var s server
	inWorld(t, options{check: s.check()}, func(t *testing.T, w *world) {
		s.stuckWith.Store(w.disk())
		w.renew()
		w.set(func() { w.reloadError = errors.New("exited with code 1") })
		w.pass(time.Hour)
		if w.wantEvents("fails its reload_check"); w.status().Reloads.Failed == 0 {
			t.Error("no failed reload was counted")
		}
	})
}
