package mesh

import (
	"net/netip"
	"slices"
)

// MaxAttempts is how many of one target's instances a connection tries.
const MaxAttempts = 5

// Balancing is how a route chooses among instances.
type Balancing string

// The values of Balancing.
const (
	RoundRobin       Balancing = ""
	Random           Balancing = "random"
	LeastConnections Balancing = "least_connections"
)

// Load is what a proxy has seen of one instance.
type Load struct {
	Open int
	// Failing means that a recent connection to it failed.
	Failing bool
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

// order starts at the instance whose turn it is. Each gets as many turns as its weight.
func (r Route) order(instances []Instance, turn uint64, load func(netip.AddrPort) Load) []Instance {
	total := 0
	for _, instance := range instances {
		total += instance.Weight
	}
	if total == 0 {
		return nil
	}
	first := 0
	for left := int(turn % uint64(total)); left >= instances[first].Weight; first++ {
		left -= instances[first].Weight
	}
	ordered := slices.Concat(instances[first:], instances[:first])
	if r.Balancing == LeastConnections {
		slices.SortStableFunc(ordered, func(a, b Instance) int { return load(a.Address).Open*b.Weight - load(b.Address).Open*a.Weight })
	}
	return ordered
}
