package identity_test

import (
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

const (
	keep    = identity.Keep
	confirm = identity.Confirm
	replace = identity.Replace
)

var confirmed = identity.Evidence{RootsConfirmed: true}

func beside(t *testing.T, bundle *identity.Bundle, roots *identity.Roots) *identity.Bundle {
	t.Helper()
	bundle, err := identity.Assemble(bundle.Leaf(), roots)
	if err != nil {
		t.Fatal(err)
	}
	return bundle
}

func TestDecide(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ca := consultest.NewCA(t)
		next := func() *identity.Bundle {
			time.Sleep(time.Hour)
			return ca.Bundle("web")
		}
		older, current, newer := next(), next(), next()
		snapshot := ca.Snapshot()
		ca.Rotate(true)
		rotated := next()
		ca.Restore(snapshot)
		oldKeyButLater := next()
		ca.SetLeafTTL(3 * time.Hour)
		shorter := next()
		ca.SetLeafTTL(2 * time.Minute)
		expired := next()
		ca.SetLeafTTL(72 * time.Hour)
		ca.Rebuild()
		rebuilt := next()

		for _, test := range []struct {
			name                 string
			current, candidate   *identity.Bundle
			fromCache, confirmed identity.Verdict
		}{
			{"first bundle", nil, current, replace, replace},
			{"same bundle", current, current, keep, keep},
			{"newer leaf", current, newer, replace, replace},
			{"older leaf", current, older, confirm, keep},
			{"expired leaf", current, expired, keep, keep},
			{"later leaf with a shorter life", current, shorter, confirm, replace},
			{"earlier leaf with a longer life", shorter, current, confirm, keep},
			{"older leaf in place of an expired one", expired, current, confirm, replace},
			{"added root", current, beside(t, current, rotated.Roots()), confirm, replace},
			{"rotation", current, rotated, confirm, replace},
			{"later leaf of a retired key", rotated, beside(t, oldKeyButLater, rotated.Roots()), confirm, keep},
			{"snapshot restore", rotated, older, confirm, replace},
			{"rebuilt cluster", current, rebuilt, confirm, replace},
		} {
			if got := identity.Decide(test.current, test.candidate, identity.Evidence{}, time.Now()); got != test.fromCache {
				t.Errorf("%s, from a cache: verdict %d, want %d", test.name, got, test.fromCache)
			}
			if got := identity.Decide(test.current, test.candidate, confirmed, time.Now()); got != test.confirmed {
				t.Errorf("%s, confirmed: verdict %d, want %d", test.name, got, test.confirmed)
			}
		}
	})
}

func TestMintedLeafReplacesOneOfTheSameSecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ca := consultest.NewCA(t)
		current, twin := ca.Bundle("web"), ca.Bundle("web")
		if got := identity.Decide(current, twin, confirmed, time.Now()); got != keep {
			t.Errorf("from an agent: verdict %d, want keep", got)
		}
		if got := identity.Decide(current, twin, identity.Evidence{RootsConfirmed: true, JustSigned: true}, time.Now()); got != replace {
			t.Errorf("just signed: verdict %d, want replace", got)
		}
	})
}

// randomSets lets a CA live through random changes, and pairs its leaves with
// its roots of the same and of other times.
func randomSets(t *testing.T, random *rand.Rand) []*identity.Bundle {
	ca := consultest.NewCA(t)
	snapshot := ca.Snapshot()
	changes := []func(){
		func() {}, func() {}, ca.RotateIntermediate, ca.PruneOldRoots, ca.Rebuild,
		func() { ca.Rotate(random.IntN(2) == 0) },
		func() { ca.SetLeafTTL(time.Duration(1+random.IntN(72)) * time.Hour) },
		func() { snapshot = ca.Snapshot() },
		func() { ca.Restore(snapshot) },
	}
	var sets []*identity.Bundle
	for range 8 {
		changes[random.IntN(len(changes))]()
		time.Sleep(time.Duration(random.IntN(3)) * 5 * time.Hour)
		sets = append(sets, ca.Bundle("web"))
		if mixed, err := identity.Assemble(sets[random.IntN(len(sets))].Leaf(), ca.Roots()); err == nil {
			sets = append(sets, mixed)
		}
	}
	return sets
}

func TestDecideProperties(t *testing.T) {
	for seed := range uint64(8) {
		synctest.Test(t, func(t *testing.T) {
			sets := randomSets(t, rand.New(rand.NewPCG(seed, 0)))
			for _, current := range sets {
				for _, candidate := range sets {
					if broken := brokenProperty(current, candidate, time.Now()); broken != "" {
						t.Fatalf("seed %d, from %s to %s: %s", seed, current, candidate, broken)
					}
				}
			}
		})
	}
}

func brokenProperty(current, candidate *identity.Bundle, now time.Time) string {
	fromCache := identity.Decide(current, candidate, identity.Evidence{}, now)
	final := identity.Decide(current, candidate, confirmed, now)
	sameRoots, valid := current.Roots().Equal(candidate.Roots()), candidate.ValidAt(now) == nil
	other, err := identity.Assemble(current.Leaf(), candidate.Roots())
	switch {
	case final == confirm:
		return "asked to confirm what is confirmed"
	case fromCache != confirm && fromCache != final:
		return "the verdict without confirmation was not the one with it"
	case final == replace && !valid:
		return "took an invalid set"
	case fromCache == replace && (!sameRoots || !candidate.NotAfter().After(current.NotAfter())):
		return "changed roots, or went back, on a cache's word"
	case final == replace && sameRoots && identity.Decide(candidate, current, confirmed, now) == replace:
		return "each replaces the other"
	case final == keep && valid && (err != nil || other.ValidAt(now) != nil):
		return "kept a leaf that no longer works"
	}
	return ""
}
