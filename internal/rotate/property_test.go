package rotate

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

// A cache gives old, new, repeated and broken answers in any order, while the
// CA really changes, the confirming read comes and goes, and the plugin crashes.
func TestAnyOrderOfAnswersLeavesACheckedBundleThatNeverGoesBackUnconfirmed(t *testing.T) {
	for seed := range uint64(12) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			inWorld(t, options{agent: true}, func(t *testing.T, w *world) {
				h := &history{world: w, random: rand.New(rand.NewPCG(seed, 0))}
				for range 40 {
					h.step(t)
				}
				w.set(func() { w.faults, w.agentLeaf = faults{}, nil })
				w.watch()
				w.pass(time.Hour)
				if got := w.disk(); !got.Roots().Equal(w.ca.Roots()) || !got.FromActiveKey() {
					t.Fatalf("%s on disk an hour after the faults ended, want the CA as it is now", got)
				}
				w.wantLatestLoaded()
			})
		})
	}
}

type history struct {
	*world

	random    *rand.Rand
	leaves    []identity.Leaf
	roots     []*identity.Roots
	snapshots []consultest.Snapshot
}

func pick[T any](h *history, from []T) T { return from[h.random.IntN(len(from))] }

func (h *history) step(t *testing.T) {
	h.leaves = append(h.leaves, h.ca.Issue(web))
	h.roots = append(h.roots, h.ca.Roots())
	h.snapshots = append(h.snapshots, h.ca.Snapshot())
	pick(h, []func(){
		func() {}, func() {}, func() {},
		func() { h.ca.Rotate(true) },
		func() { h.ca.Rotate(false) },
		h.ca.RotateIntermediate, h.ca.PruneOldRoots,
		func() { h.ca.Restore(pick(h, h.snapshots)) },
	})()

	fresh := h.ca.Issue(web)
	offer := pick(h, []identity.Leaf{
		fresh, fresh, pick(h, h.leaves), pick(h, h.leaves), h.disk().Leaf(),
		{},
		{Key: pick(h, h.leaves).Key, Chain: fresh.Chain},
		h.ca.Issue(identity.Spec{Service: "db"}),
	})
	cached := pick(h, []*identity.Roots{h.ca.Roots(), pick(h, h.roots)})
	confirmError := pick(h, []error{nil, errDown, identity.ErrNoRoots})

	before := h.disk()
	h.set(func() { h.offer, h.cachedRoots, h.confirmError = &offer, cached, confirmError })
	h.manager.RootsChanged(cached)
	if h.random.IntN(5) == 0 {
		h.crash(0, options{})
	}
	_ = h.rotator.Renew(t.Context()) // most offers are rightly refused
	h.pass(testWindow + leafTimeout + time.Second)

	after := h.disk()
	if _, err := identity.Check(after.Leaf(), after.Roots(), web, time.Now()); err != nil {
		t.Fatalf("on disk: %v", err)
	}
	loaded := h.reloads()
	for i := 1; i < len(loaded); i++ {
		if loaded[i].Fingerprint() == loaded[i-1].Fingerprint() {
			t.Fatalf("reload %d was for the same content as the one before", i+1)
		}
	}
	sameRoots := after.Roots().Equal(before.Roots())
	if !sameRoots && (confirmError != nil || !after.Roots().Equal(h.ca.Roots())) {
		t.Fatal("the roots changed on a cache's word")
	}
	if after.NotAfter().Before(before.NotAfter()) {
		old, err := identity.Check(before.Leaf(), after.Roots(), web, time.Now())
		if confirmError != nil || err == nil && (old.FromActiveKey() || !after.FromActiveKey()) {
			t.Fatalf("went back from %s to %s", before, after)
		}
	}
}
