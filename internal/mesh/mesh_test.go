package mesh

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
)

var (
	anyName = rapid.SampledFrom([]string{"default", "a", "b"})
	pattern = rapid.SampledFrom([]string{"default", "a", "b", Wildcard})
	anyRule = rapid.Custom(func(t *rapid.T) Rule {
		return Rule{
			Partition: rapid.SampledFrom([]string{"", "", "p"}).Draw(t, "partition"), Namespace: pattern.Draw(t, "namespace"), Source: pattern.Draw(t, "source"),
			Action: rapid.SampledFrom([]Action{Allow, Deny, "", "from-a-later-release"}).Draw(t, "action"),
		}
	})
	anyCaller = rapid.Custom(func(t *rapid.T) identity.ID {
		return identity.ID{
			Partition: rapid.SampledFrom([]string{"", "", "p"}).Draw(t, "partition"), Namespace: anyName.Draw(t, "namespace"),
			Datacenter: anyName.Draw(t, "datacenter"), Service: rapid.SampledFrom([]string{"a", "b", "ab", Wildcard}).Draw(t, "service"),
		}
	})
)

func allows(caller identity.ID, byDefault Action, rules ...Rule) bool {
	s := Snapshot{Listeners: Listeners{Inbound: &Inbound{To: address.Address{Port: 1}}}, Intentions: &Intentions{Rules: rules, Default: byDefault}}
	return s.Authorize(caller).Allowed
}

func TestFirstRuleThatNamesTheCallerDecides(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		caller, rules := anyCaller.Draw(t, "caller"), rapid.SliceOf(anyRule).Draw(t, "rules")
		byDefault := rapid.SampledFrom([]Action{Allow, Deny, ""}).Draw(t, "default")
		var spellings []string
		for _, namespace := range []string{caller.Namespace, Wildcard} {
			spellings = append(spellings, caller.Partition+"/"+namespace+"/"+caller.Service, caller.Partition+"/"+namespace+"/"+Wildcard)
		}
		want := byDefault
		for _, rule := range slices.Backward(rules) {
			if slices.Contains(spellings, rule.Partition+"/"+rule.Namespace+"/"+rule.Source) {
				want = rule.Action
			}
		}
		if got := allows(caller, byDefault, rules...); got != (want == Allow) {
			t.Fatalf("allowed is %t under the action %q", got, want)
		}
	})
}

func TestWhatIsUnknownOrRefusedDenies(t *testing.T) {
	open, inbound := &Intentions{Default: Allow}, Listeners{Inbound: &Inbound{To: address.Address{Port: 1}}}
	for want, s := range map[string]Snapshot{
		"not known yet":  {Listeners: inbound},
		"has not said":   {Listeners: inbound, Intentions: &Intentions{}},
		"takes no calls": {Intentions: open},
		"no calls":       {Listeners: Listeners{Inbound: &Inbound{}}, Intentions: open},
		"an extension":   {Intentions: open, Refusal: "an extension"},
		"a cipher":       {Listeners: inbound, Intentions: open, TLS: TLS{Incoming: TLSSettings{Refusal: "a cipher"}}},
	} {
		if got := s.Authorize(identity.ServiceID("td", "dc1", "web")); got.Allowed || !strings.Contains(got.Reason, want) {
			t.Errorf("got %+v, want a denial with %q", got, want)
		}
	}
}

func TestFormattingShowsNoKey(t *testing.T) {
	if text := fmt.Sprintf("%v %+[1]v", Snapshot{Credentials: Credentials{Key: "secret"}}); strings.Contains(text, "secret") {
		t.Error(text)
	}
}

func drawRoute(t *rapid.T) (route Route, loads map[netip.AddrPort]Load) {
	loads = map[netip.AddrPort]Load{}
	for range rapid.IntRange(1, 3).Draw(t, "targets") {
		var target Target
		for _, weight := range rapid.SliceOfN(rapid.IntRange(0, 4), 0, 8).Draw(t, "weights") {
			at := netip.AddrPortFrom(netip.IPv6Loopback(), uint16(len(loads)+1))
			loads[at] = Load{Open: rapid.IntRange(0, 9).Draw(t, "open"), Failing: rapid.IntRange(0, 3).Draw(t, "failing") == 0}
			target.Instances = append(target.Instances, Instance{at, weight})
		}
		route.Targets = append(route.Targets, target)
	}
	return route, loads
}

func TestAttemptsGoByTargetAndThenByHealth(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		route, loads := drawRoute(t)
		route.Balancing = rapid.SampledFrom([]Balancing{RoundRobin, Random, LeastConnections}).Draw(t, "balancing")
		left := route.Attempts(rapid.Uint64().Draw(t, "turn"), func(at netip.AddrPort) Load { return loads[at] })
		for i, target := range route.Targets {
			untried := slices.DeleteFunc(slices.Clone(target.Instances), func(instance Instance) bool { return instance.Weight == 0 })
			for range min(len(untried), MaxAttempts) {
				at := slices.IndexFunc(untried, func(instance Instance) bool { return instance.Address == left[0].Address })
				if at < 0 || left[0].Target != &route.Targets[i] {
					t.Fatalf("%v is not an untried instance of target %d", left[0].Address, i)
				}
				picked, load := untried[at], loads[untried[at].Address]
				for _, other := range untried {
					switch its := loads[other.Address]; {
					case load.Failing && !its.Failing:
						t.Fatalf("%v is failing, and comes before %v", picked, other)
					case route.Balancing == LeastConnections && its.Failing == load.Failing && its.Open*picked.Weight < load.Open*other.Weight:
						t.Fatalf("%v is busier than %v", picked, other)
					}
				}
				untried, left = slices.Delete(untried, at, at+1), left[1:]
			}
		}
		if route.Refusal = "a router"; len(left) > 0 || route.Attempts(0, nil) != nil {
			t.Fatalf("%v are too many, or a refused route has attempts", left)
		}
	})
}

func TestEachInstanceGetsAsManyTurnsAsItsWeight(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		route, _ := drawRoute(t)
		turn, turns := rapid.Uint64Max(1<<62).Draw(t, "turn"), map[netip.AddrPort]int{}
		for _, instance := range route.Targets[0].Instances {
			for range instance.Weight {
				turn++
				turns[route.Attempts(turn, func(netip.AddrPort) Load { return Load{} })[0].Address]++
			}
		}
		for _, instance := range route.Targets[0].Instances {
			if turns[instance.Address] != instance.Weight {
				t.Fatalf("%v had %d turns", instance, turns[instance.Address])
			}
		}
	})
}
