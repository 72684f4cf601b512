package rotate

import (
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

func TestRestartAfterConsulWasRebuiltGetsTheNewClustersCertificate(t *testing.T) {
	forEachIssuer(t, func(t *testing.T, w *world) {
		w.stop()
		w.ca.Rebuild()
		w.watch()
		w.restart()
		if _, err := identity.Check(w.disk().Leaf(), w.ca.Roots(), web, time.Now()); err != nil {
			t.Errorf("on disk: %v", err)
		}
	})
}

func TestRestartAfterASnapshotRestoreGetsACertificateThatPeersAccept(t *testing.T) {
	forEachIssuer(t, func(t *testing.T, w *world) {
		snapshot := w.ca.Snapshot()
		w.ca.Rotate(false)
		w.watch()
		w.pass(3 * testWindow)
		w.stop()
		w.ca.Restore(snapshot)
		w.set(func() { w.agentLeaf = nil })
		w.watch()
		w.restart()
		if _, err := identity.Check(w.disk().Leaf(), w.ca.Roots(), web, time.Now()); err != nil {
			t.Errorf("on disk: %v", err)
		}
	})
}

func TestProgramThatKeepsExitingIsRenewedOnSchedule(t *testing.T) {
	forEachIssuer(t, func(t *testing.T, w *world) {
		leaves := map[string]bool{}
		for range 30 * 24 {
			w.restart()
			leaves[w.disk().Serial()] = true
			if w.pass(time.Hour); w.disk().ValidAt(time.Now()) != nil {
				t.Fatalf("%s ran out", w.disk())
			}
		}
		// Each lives three days, and is replaced after half of that at the soonest.
		if len(leaves) < 10 || len(leaves) > 23 {
			t.Errorf("%d leaves in 30 days", len(leaves))
		}
	})
}

func TestProgramThatKeepsExitingFollowsARotationOncePeersHaveHadTheirWindow(t *testing.T) {
	forEachIssuer(t, func(t *testing.T, w *world) {
		w.stop()
		first := w.disk()
		w.ca.Rotate(false)
		w.watch()
		if w.restart(); w.disk() != first || w.count().issues > 0 {
			t.Fatalf("%s on disk after %d requests, want the stored bundle and none", w.disk(), w.count().issues)
		}
		w.pass(2 * testWindow)
		w.restart()
		if !w.onDemand {
			w.set(func() { w.agentLeaf = nil }) // the agent has replaced it by now
			w.restart()
		}
		if got := w.disk(); !got.FromActiveKey() || !got.Roots().Equal(w.ca.Roots()) {
			t.Errorf("%s on disk, want the CA as it is now", got)
		}
	})
}

func TestRestartWaitsOnlyBrieflyForConsul(t *testing.T) {
	forEachIssuer(t, func(t *testing.T, w *world) {
		first := w.disk()
		w.set(func() { w.outage = errSilence })
		if took := w.restart(); took > 0 {
			t.Errorf("a restart with a fresh bundle took %s", took)
		}
		w.pass(60 * time.Hour)
		if took := w.restart(); took != catchUpTimeout || w.disk() != first {
			t.Errorf("a restart with a bundle that is due took %s and left %s, want %s and the stored bundle", took, w.disk(), catchUpTimeout)
		}
	})
}
