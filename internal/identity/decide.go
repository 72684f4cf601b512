package identity

import "time"

// Verdict is what to do with a candidate bundle.
type Verdict int

const (
	// Keep the current bundle.
	Keep Verdict = iota
	// Confirm the roots with a consistent read, then decide again.
	Confirm
	// Replace the current bundle.
	Replace
)

// Evidence is what is known of where a candidate came from.
type Evidence struct {
	// RootsConfirmed means that its roots come from a consistent read.
	RootsConfirmed bool
	// JustSigned means that a server has just signed its leaf for a new key, so no
	// cache can have held it.
	JustSigned bool
}

// Decide says whether candidate may replace current, which is nil before a
// task has a bundle.
//
// No index, serial or date orders two of Consul's answers safely: all of them
// go back with a snapshot restore. So only a valid leaf that is younger than
// the current one and outlives it, from the active key and under the same
// roots, is accepted from a cache. Every other change needs confirmed roots,
// and Decide never answers Confirm once it has them.
func Decide(current, candidate *Bundle, evidence Evidence, now time.Time) Verdict {
	if candidate.ValidAt(now) != nil {
		return Keep
	}
	if current == nil {
		return Replace
	}
	sameRoots := candidate.roots.Equal(current.roots)
	sameLeaf := candidate.leaf.Fingerprint() == current.leaf.Fingerprint()
	switch {
	case sameRoots && sameLeaf:
		return Keep
	case sameRoots && candidate.FromActiveKey() && isNewer(candidate, current):
		return Replace
	case !evidence.RootsConfirmed:
		return Confirm
	case sameLeaf || isPreferred(candidate, current.leaf, evidence, now):
		return Replace
	default:
		return Keep
	}
}

func isNewer(candidate, current *Bundle) bool {
	ours, theirs := candidate.Certificate(), current.Certificate()
	return ours.NotAfter.After(theirs.NotAfter) && !ours.NotBefore.Before(theirs.NotBefore)
}

// isPreferred compares two leaves under the candidate's roots, which are known to
// be Consul's present ones.
func isPreferred(candidate *Bundle, leaf Leaf, evidence Evidence, now time.Time) bool {
	other, err := Assemble(leaf, candidate.roots)
	if err != nil || other.ValidAt(now) != nil {
		return true
	}
	if active := candidate.FromActiveKey(); active != other.FromActiveKey() {
		return active
	}
	// The date of issue comes first, or with a shortened LeafCertTTL each of two leaves
	// could replace the other.
	return evidence.JustSigned || candidate.Certificate().NotBefore.After(other.Certificate().NotBefore) ||
		isNewer(candidate, other)
}
