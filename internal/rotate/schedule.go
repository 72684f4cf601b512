package rotate

import (
	"hash/fnv"
	"math"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

const (
	// backdating is how long before its signing a Consul leaf becomes valid.
	backdating = time.Minute

	// A Consul agent replaces a leaf at a random point between these parts of
	// its life, and gives the same leaf until then.
	agentRenewsFrom = 0.6
	agentRenewsBy   = 0.9

	// never stands for a wait that nothing has bounded yet.
	never = time.Duration(math.MaxInt64)
)

// lifePoint returns the time at which the given part of a leaf's life is over.
func lifePoint(bundle *identity.Bundle, part float64) time.Time {
	return bundle.Certificate().NotBefore.Add(time.Duration(part * float64(lifetime(bundle))))
}

func lifetime(bundle *identity.Bundle) time.Duration {
	return bundle.NotAfter().Sub(bundle.Certificate().NotBefore)
}

// renewalTime returns when to ask for the next leaf. Its jitter comes from the
// leaf itself, so it survives restarts, and tasks that share a leaf ask
// together.
func renewalTime(bundle *identity.Bundle, mints bool, obtained time.Time) time.Time {
	hash := fnv.New32a()
	_, _ = hash.Write([]byte(bundle.Leaf().Fingerprint()))
	jitter := float64(hash.Sum32()) / math.MaxUint32

	if !mints {
		return lifePoint(bundle, agentRenewsFrom+0.05*jitter)
	}
	// Counted from the signing, by whichever clock is later. Otherwise a short
	// leaf, or any leaf on a node whose clock is ahead, would be due on arrival.
	signed := bundle.Certificate().NotBefore.Add(min(backdating, lifetime(bundle)))
	if obtained.After(signed) && obtained.Before(bundle.NotAfter()) {
		signed = obtained
	}
	return signed.Add(time.Duration((0.45 + 0.1*jitter) * float64(bundle.NotAfter().Sub(signed))))
}
