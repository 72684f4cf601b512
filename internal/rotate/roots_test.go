package rotate

import (
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/consulagent"
)

func TestCrossSignedRootIsWrittenAtOnceAndReloadedOnce(t *testing.T) {
	forEachIssuer(t, func(t *testing.T, w *world) {
		w.ca.Rotate(true)
		w.watch()
		if !w.disk().Roots().Equal(w.ca.Roots()) {
			t.Fatal("the new root is not on disk")
		}
		w.pass(testWindow)
		if !w.disk().FromActiveKey() {
			t.Fatal("no new leaf within the window")
		}
		w.pass(time.Hour)
		w.wantReloads(1)
		w.wantEvents()
	})
}

// wantTwoWindows reports a change of root, and wants the first reload in one
// window and the new leaf only in the next.
func (w *world) wantTwoWindows() {
	w.t.Helper()
	before := w.disk()
	w.watch()
	w.pass(testWindow - time.Nanosecond)
	w.wantReloads(1)
	if !sameLeaf(w.disk(), before) {
		w.t.Fatal("took a new leaf before peers could learn its root")
	}
	w.pass(testWindow)
	if !w.disk().FromActiveKey() {
		w.t.Fatal("no new leaf within the second window")
	}
}

func TestRootWithoutCrossSigningIsLoadedBeforeAnyLeafUsesIt(t *testing.T) {
	inWorld(t, options{splay: time.Hour}, func(t *testing.T, w *world) {
		w.ca.Rotate(false)
		w.wantTwoWindows()
		w.pass(time.Hour)
		w.wantReloads(2)
	})
}

// Consul cross-signs a root with the one before it alone, which a program that
// is still waiting out its splay has not loaded.
func TestSecondRootInQuickSuccessionIsLoadedBeforeAnyLeafUsesIt(t *testing.T) {
	inWorld(t, options{splay: time.Hour}, func(t *testing.T, w *world) {
		w.ca.Rotate(true)
		w.watch()
		w.pass(testWindow)
		w.ca.Rotate(true)
		w.wantTwoWindows()
	})
}

func TestRoutineRenewalWaitsForPeersToLearnARoot(t *testing.T) {
	inWorld(t, options{}, func(t *testing.T, w *world) {
		first := w.disk()
		w.pass(time.Until(w.status().NextRenewal) - time.Second)
		w.ca.Rotate(false)
		w.watch()
		w.pass(testWindow - time.Nanosecond)
		if !sameLeaf(w.disk(), first) {
			t.Fatal("renewed before peers could learn the root")
		}
		w.pass(time.Second)
		if !w.disk().FromActiveKey() {
			t.Fatal("the renewal that was due did not follow the window")
		}
	})
}

func TestEndlessRootChangesDoNotStarveRenewal(t *testing.T) {
	inWorld(t, options{}, func(t *testing.T, w *world) {
		w.manager.window = 3 * time.Hour
		first := w.disk()
		for time.Now().Before(first.LifePoint(0.7)) && sameLeaf(w.disk(), first) {
			w.ca.Rotate(false)
			w.watch()
			w.pass(2 * time.Hour)
		}
		if sameLeaf(w.disk(), first) {
			t.Fatal("not renewed at 70% of its life")
		}
	})
}

func TestNewIntermediateUnderTheSameRootRenews(t *testing.T) {
	forEachIssuer(t, func(t *testing.T, w *world) {
		first := w.disk()
		w.ca.RotateIntermediate()
		w.watch()
		w.pass(testWindow)
		if sameLeaf(w.disk(), first) {
			t.Fatal("still the leaf of the old signing key")
		}
		w.wantReloads(1)
	})
}

func TestRootsAreReloadedAloneIfNoLeafComes(t *testing.T) {
	inWorld(t, options{}, func(t *testing.T, w *world) {
		w.set(func() { w.offer = new(w.onDisk.Leaf()) })
		w.ca.Rotate(true)
		w.watch()
		w.pass(leafTimeout)
		w.wantReloads(0)
		w.pass(testWindow)
		w.wantReloads(1)
	})
}

func TestStaleWatchChangesNothing(t *testing.T) {
	inWorld(t, options{}, func(t *testing.T, w *world) {
		old := w.ca.Roots()
		w.ca.Rotate(true)
		w.watch()
		w.pass(time.Minute)
		settled, before := w.disk(), w.count()

		w.manager.RootsChanged(old)
		w.pass(time.Hour)
		if after := w.count(); w.disk() != settled || after.confirms != before.confirms+1 || after.issues != before.issues {
			t.Errorf("went from %+v to %+v with %s on disk, want one confirming read and no change", before, after, w.disk())
		}
		w.wantReloads(1)
	})
}

func TestRootIsDroppedOnlyOnceConfirmed(t *testing.T) {
	inWorld(t, options{}, func(t *testing.T, w *world) {
		w.ca.Rotate(true)
		w.watch()
		w.pass(time.Minute)
		w.set(func() { w.confirmError = errDown })
		w.ca.PruneOldRoots()
		w.watch()
		w.pass(time.Hour)
		if n := len(w.disk().Roots().Certificates()); n != 2 {
			t.Fatalf("%d roots on disk without a confirming read, want 2", n)
		}
		w.set(func() { w.confirmError = nil })
		w.pass(maxRetry)
		if n := len(w.disk().Roots().Certificates()); n != 1 {
			t.Fatalf("%d roots on disk, want the old one gone", n)
		}
		w.wantReloads(2)
	})
}

func TestRenewalDoesNotRelyOnTheWatch(t *testing.T) {
	forEachIssuer(t, func(t *testing.T, w *world) {
		w.set(func() { w.cachedRoots = w.ca.Roots() })
		w.ca.Rotate(false)
		w.pass(47 * time.Hour)
		if got := w.disk(); !got.Roots().Equal(w.ca.Roots()) || !got.FromActiveKey() {
			t.Errorf("%s on disk, want a leaf and roots from after the rotation", got)
		}
		w.wantReloads(1)
	})
}

func rollbacks(t *testing.T, opts options, story func(t *testing.T, w *world, rollBack func())) {
	for _, name := range []string{"restore", "rebuild"} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, opts, func(t *testing.T, w *world) {
				snapshot := w.ca.Snapshot()
				w.ca.Rotate(false)
				w.watch()
				w.pass(time.Hour)
				story(t, w, func() {
					if w.ca.Restore(snapshot); name == "rebuild" {
						w.ca.Rebuild()
					}
					w.watch()
				})
			})
		})
	}
}

func TestRollbackIsFollowedAndReloadedWithoutSplay(t *testing.T) {
	rollbacks(t, options{splay: time.Hour}, func(t *testing.T, w *world, rollBack func()) {
		w.pass(time.Hour)
		rollBack()
		w.pass(testWindow)
		if got := w.disk(); !got.Roots().Equal(w.ca.Roots()) || !got.FromActiveKey() {
			t.Fatalf("%s on disk, want a bundle from the CA as it is now", got)
		}
		w.wantReloads(3)
	})
}

func TestRollbackBehindAStaleAgentKeepsTheFilesAndSaysWhatToDo(t *testing.T) {
	rollbacks(t, options{agent: true}, func(t *testing.T, w *world, rollBack func()) {
		working := w.disk()
		w.set(func() { w.agentStuck = true })
		rollBack()
		w.pass(10 * time.Minute)
		if w.disk() != working {
			t.Fatalf("%s on disk, want the working set", w.disk())
		}
		w.wantEvents("restart the Consul agent")

		w.set(func() { w.agentLeaf = nil })
		w.pass(maxRetry)
		w.wantEvents("restart the Consul agent", "works again")
		w.wantReloads(3)
	})
}

func TestAgentThatKeepsALeafOfTheOldKeyIsReported(t *testing.T) {
	inWorld(t, options{agent: true}, func(t *testing.T, w *world) {
		w.set(func() { w.agentStuck = true })
		w.ca.Rotate(true)
		w.watch()
		w.pass(testWindow + consulagent.GracePeriod)
		w.wantEvents()
		w.pass(5 * time.Minute)
		w.wantEvents("not from the CA's active key")
	})
}

func TestRotationWhileAwayIsCaughtUp(t *testing.T) {
	forEachIssuer(t, func(t *testing.T, w *world) {
		w.stop()
		w.ca.Rotate(true)
		w.watch()
		w.crash(time.Hour, options{})
		w.pass(testWindow)
		if got := w.disk(); !got.Roots().Equal(w.ca.Roots()) || !got.FromActiveKey() {
			t.Fatalf("%s on disk, want a bundle from after the rotation", got)
		}
		w.wantReloads(1)
	})
}

func TestRootChangeIsFollowedWhileWaitingOnTheAgentsSchedule(t *testing.T) {
	inWorld(t, options{agent: true}, func(t *testing.T, w *world) {
		w.pass(48 * time.Hour)
		w.set(func() { w.agentStuck = true }) // for the agent's own jitter
		w.ca.Rotate(true)
		w.watch()
		w.pass(testWindow)
		w.set(func() { w.agentStuck = false })
		w.pass(2 * consulagent.PollInterval)
		if !w.disk().FromActiveKey() {
			t.Fatal("still the leaf of the old root")
		}
		w.wantReloads(1)
	})
}

func TestRollbackThatIsUndoneLeavesNoAlarm(t *testing.T) {
	rollbacks(t, options{agent: true}, func(t *testing.T, w *world, rollBack func()) {
		right := w.ca.Snapshot()
		w.set(func() { w.agentStuck = true })
		rollBack()
		w.pass(10 * time.Minute)
		w.ca.Restore(right)
		w.watch()
		w.pass(10 * time.Minute)
		w.wantEvents("restart the Consul agent", "works again")
	})
}

// renewAcrossRotation has the servers sign a routine renewal under the old root, and
// the roots change before they are read.
func (w *world) renewAcrossRotation(crossSigned bool) {
	w.t.Helper()
	w.pass(time.Until(w.status().NextRenewal) - time.Second)
	w.set(func() { w.queued = []identity.Leaf{w.ca.Issue(web)} })
	w.ca.Rotate(crossSigned)
	w.pass(time.Second)
	if got := w.disk(); w.count().issues != 1 || got.FromActiveKey() || !got.Roots().Equal(w.ca.Roots()) {
		w.t.Fatalf("%s on disk, want a new leaf of the old root beside the new roots", got)
	}
}

func TestLeafSignedJustBeforeARotationIsReplacedWithinTheWindow(t *testing.T) {
	inWorld(t, options{}, func(t *testing.T, w *world) {
		w.renewAcrossRotation(true)
		w.watch()
		w.pass(testWindow)
		if !w.disk().FromActiveKey() {
			t.Fatal("still the leaf of the old root")
		}
		w.wantReloads(1)
	})
}

func TestLeafSignedJustBeforeARotationWaitsForPeersToLearnTheRoot(t *testing.T) {
	inWorld(t, options{}, func(t *testing.T, w *world) {
		w.renewAcrossRotation(false)
		w.wantTwoWindows()
	})
}

func TestServersThatKeepSigningWithTheOldKeyAreAskedOnceMore(t *testing.T) {
	inWorld(t, options{}, func(t *testing.T, w *world) {
		leaves := []identity.Leaf{w.ca.Issue(web), w.ca.Issue(web)}
		w.set(func() { w.queued = leaves })
		w.ca.Rotate(true)
		w.watch()
		w.pass(time.Hour)
		if n := w.count().issues; n != len(leaves) {
			t.Errorf("%d signings, want %d", n, len(leaves))
		}
	})
}
