package mesh

import (
	"cmp"
	"hash/fnv"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
)

// MaxAttempts is how many of one target's instances a connection tries.
const MaxAttempts = 5

// Balancing is how a route chooses among instances.
type Balancing string

// The values of Balancing.
const (
	RoundRobin Balancing = ""
	Random     Balancing = "random"
	// LeastConnections counts requests, for HTTP.
	LeastConnections Balancing = "least_connections"
	// Hash is for HTTP. A request with nothing to hash goes to a random instance.
	Hash Balancing = "hash"
)

// Load is what a proxy has seen of one instance.
type Load struct {
	Open int
	// Failing means that a recent connection to it failed.
	Failing bool
	// Ejected and Tried are for HTTP. Tried means that this request has had its turn there.
	Ejected, Tried bool
}

// Attempt is one instance to try, and the target that it must prove to be.
type Attempt struct {
	Target  *Target
	Address netip.AddrPort
}

// Attempts returns the instances that a connection tries, in order: those of the first
// target that has any, and then those of the targets to fail over to. turn counts the
// route's connections, or is random if the route says so.
func (r Route) Attempts(turn uint64, load func(netip.AddrPort) Load) (attempts []Attempt) {
	if r.Refusal != "" {
		return nil
	}
	for i := range r.Targets {
		target := &r.Targets[i]
		var working, failing []Instance
		for _, instance := range target.Instances {
			switch {
			case instance.Weight <= 0:
			case load(instance.Address).Failing:
				failing = append(failing, instance)
			default:
				working = append(working, instance)
			}
		}
		ordered := slices.Concat(r.order(working, turn, load), r.order(failing, turn, load))
		for _, instance := range ordered[:min(len(ordered), MaxAttempts)] {
			attempts = append(attempts, Attempt{target, instance.Address})
		}
	}
	return attempts
}

// order starts at the instance whose turn it is.
func (r *Resolver) order(instances []Instance, turn uint64, load func(netip.AddrPort) Load) []Instance {
	if len(instances) == 0 {
		return nil
	}
	first := whoseTurn(instances, func(i Instance) int { return i.Weight }, turn)
	ordered := slices.Concat(instances[first:], instances[:first])
	if r.Balancing == LeastConnections {
		slices.SortStableFunc(ordered, func(a, b Instance) int { return load(a.Address).Open*b.Weight - load(b.Address).Open*a.Weight })
	}
	return ordered
}

// Pick returns the instance that a request tries next, if any is left. It takes the first
// target that has one, and an ejected instance only if no target has another. turn is as
// for Attempts, and key is what Hash goes by.
func (r *Resolver) Pick(turn uint64, key string, load func(*Target, netip.AddrPort) Load) (Attempt, bool) {
	for _, ejected := range []bool{false, true} {
		for i := range r.Targets {
			target := &r.Targets[i]
			var few [16]candidate
			if candidates := target.candidates(few[:0], ejected, load); len(candidates) > 0 {
				return Attempt{target, r.choose(candidates, turn, key).Address}, true
			}
		}
	}
	return Attempt{}, false
}

type candidate struct {
	Instance
	Load
}

// candidates appends the target's working instances, or else its failing ones.
func (t *Target) candidates(list []candidate, ejected bool, load func(*Target, netip.AddrPort) Load) []candidate {
	tried := 0
	for _, instance := range t.Instances {
		if c := (candidate{instance, load(t, instance.Address)}); c.Tried {
			tried++
		} else if c.Weight > 0 && c.Ejected == ejected {
			list = append(list, c)
		}
	}
	if tried >= MaxAttempts {
		return nil
	}
	if slices.ContainsFunc(list, func(c candidate) bool { return !c.Failing }) {
		return slices.DeleteFunc(list, func(c candidate) bool { return c.Failing })
	}
	return list
}

func (r *Resolver) choose(candidates []candidate, turn uint64, key string) candidate {
	if r.Balancing == Hash && key != "" {
		return slices.MaxFunc(candidates, func(a, b candidate) int { return cmp.Compare(a.affinity(key), b.affinity(key)) })
	}
	first := whoseTurn(candidates, func(c candidate) int { return c.Weight }, turn)
	best := candidates[first]
	if r.Balancing == LeastConnections {
		for i := range candidates {
			if c := candidates[(first+i)%len(candidates)]; c.Open*best.Weight < best.Open*c.Weight {
				best = c
			}
		}
	}
	return best
}

// whoseTurn gives each item as many turns as its weight. Some weight must be above 0.
func whoseTurn[T any](items []T, weight func(T) int, turn uint64) (index int) {
	total := 0
	for _, item := range items {
		total += weight(item)
	}
	for left := int(turn % uint64(total)); left >= weight(items[index]); index++ {
		left -= weight(items[index])
	}
	return index
}

// affinity is the score of weighted rendezvous hashing. Every proxy gives a key the same
// instance with no table, and only the keys of an instance that leaves are moved.
func (i Instance) affinity(key string) float64 {
	hash := fnv.New64a()
	address, _ := i.Address.AppendBinary(make([]byte, 0, 32)) // it cannot fail
	_, _ = hash.Write([]byte(key))
	_, _ = hash.Write(address)
	// FNV alone leaves similar inputs with similar high bits.
	uniform := rand.NewPCG(hash.Sum64(), hash.Sum64()).Uint64() >> 11
	return float64(i.Weight) / -math.Log((float64(uniform)+0.5)/(1<<53))
}
