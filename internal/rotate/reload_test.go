package rotate

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const noop, restart, signal = config.ChangeNoop, config.ChangeRestart, config.ChangeSignal

// thirdSlot restarts at two minutes past every tenth.
var thirdSlot = options{modes: config.Modes{Leaf: restart, Roots: restart}, splay: 10 * time.Minute, stagger: time.Minute, slot: 2}

func (w *world) wantModes(want ...config.ChangeMode) {
	w.t.Helper()
	var got []config.ChangeMode
	for _, told := range read(w, func() []telling { return w.told }) {
		got = append(got, told.mode)
	}
	if !slices.Equal(got, want) {
		w.t.Fatalf("reloaded by %q, want %q", got, want)
	}
}

func (w *world) wantInThirdSlot(reloads int) {
	w.t.Helper()
	w.wantReloads(reloads)
	for _, told := range read(w, func() []telling { return w.told }) {
		if into := told.at.Sub(told.at.Truncate(10 * time.Minute)); into < 2*time.Minute || into > 2*time.Minute+2*time.Second {
			w.t.Fatalf("a restart began %s into its cycle, want 2m", into)
		}
	}
}

func TestStaggeredRestartBeginsInItsSlotAndStatusSaysWhen(t *testing.T) {
	inWorld(t, thirdSlot, func(t *testing.T, w *world) {
		for i := range 7 {
			w.pass(time.Duration(i) * 97 * time.Second)
			w.renew()
			pending := w.status().Programs
			if len(pending) != 1 || pending[0].ReloadMode != restart {
				t.Fatalf("the status has %+v, want a pending restart", pending)
			}
			w.pass(time.Until(pending[0].ReloadDue) - time.Second)
			if n := len(w.reloads()); n != i {
				t.Fatalf("%d restarts before number %d was due", n, i+1)
			}
			w.pass(time.Second)
			w.wantInThirdSlot(i + 1)
			if pending := w.status().Programs; len(pending) > 0 {
				t.Fatalf("the status still has %+v", pending)
			}
		}
	})
}

func TestMissedSlotIsMadeUpInTheNextCycle(t *testing.T) {
	for name, miss := range map[string]func(*world){
		"not ready":       func(w *world) { w.set(func() { w.reloadError = wait.ErrNotReady }); w.pass(90 * time.Second) },
		"failed":          func(w *world) { w.set(func() { w.reloadError = errors.New("no") }); w.pass(90 * time.Second) },
		"plugin was away": func(w *world) { w.crash(90*time.Second, thirdSlot) },
		"clock jumped":    func(w *world) { w.skew.Store(int64(90 * time.Second)) },
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, thirdSlot, func(_ *testing.T, w *world) {
				w.renew()
				miss(w)
				w.set(func() { w.reloadError = nil })
				w.pass(10 * time.Minute)
				w.wantInThirdSlot(1)
			})
		})
	}
}

func TestProgramWithoutAValidCertificateDoesNotWaitForItsSlot(t *testing.T) {
	daily := thirdSlot
	daily.splay, daily.slot = day, 0
	t.Run("rebuilt CA", func(t *testing.T) {
		inWorld(t, daily, func(_ *testing.T, w *world) {
			w.ca.Rebuild()
			w.watch()
			w.pass(testWindow)
			w.wantReloads(1)
		})
	})
	t.Run("expiry before the slot", func(t *testing.T) {
		inWorld(t, daily, func(_ *testing.T, w *world) {
			// The short leaf comes just before the slot, so that no routine renewal, whose
			// time is random, falls inside the test.
			w.pass(day - 2*time.Minute)
			w.ca.SetLeafTTL(time.Hour)
			w.renew()
			w.wantReloads(0)
			w.pass(2 * time.Minute)
			w.wantReloads(1)
			w.renew()
			w.wantReloads(2)
		})
	})
}

func TestRootsHaveAModeOfTheirOwn(t *testing.T) {
	etcd := thirdSlot
	etcd.modes.Leaf = noop
	inWorld(t, etcd, func(t *testing.T, w *world) {
		w.pass(5 * day)
		if status := w.status(); status.Renewals.OK < 3 || status.NotifiedNotAfter != status.NotAfter {
			t.Fatalf("status %+v, want routine renewals that count as loaded", status)
		}
		w.wantModes()
		w.ca.Rotate(true)
		w.watch()
		w.pass(testWindow + 10*time.Minute)
		w.wantInThirdSlot(1)
	})
	inWorld(t, options{modes: config.Modes{Leaf: signal, Roots: restart}}, func(_ *testing.T, w *world) {
		w.renew()
		w.ca.Rotate(true)
		w.watch()
		w.pass(time.Hour)
		w.ca.PruneOldRoots()
		w.watch()
		w.pass(time.Hour)
		w.wantModes(signal, restart, restart)
	})
}

func TestNoopForRootsNeverHidesANewLeaf(t *testing.T) {
	inWorld(t, options{modes: config.Modes{Leaf: signal, Roots: noop}}, func(_ *testing.T, w *world) {
		w.ca.Rebuild()
		w.watch()
		w.pass(time.Hour)
		w.wantModes(signal)
		w.wantLatestLoaded()
	})
}
