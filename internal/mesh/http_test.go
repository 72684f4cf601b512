package mesh

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/httprule"
)

func TestFirstPermissionDecidesAndThenTheDefault(t *testing.T) {
	anyPath, anyAction := rapid.SampledFrom([]string{"/", "/a", "/ab", "/b"}), rapid.SampledFrom([]Action{Allow, Deny, "", ByPermissions})
	rapid.Check(t, func(t *rapid.T) {
		rule := Rule{Namespace: "default", Source: "web", Action: ByPermissions}
		for range rapid.IntRange(0, 4).Draw(t, "permissions") {
			rule.Permissions = append(rule.Permissions, Permission{Action: anyAction.Draw(t, "action"), Match: httprule.Match{Path: httprule.Text{Prefix: anyPath.Draw(t, "prefix")}}})
		}
		// The lower intention never counts.
		lower := Rule{Namespace: "default", Source: Wildcard, Action: anyAction.Draw(t, "lower")}
		s := Snapshot{
			Listeners:  Listeners{Inbound: &Inbound{To: address.Address{Socket: "s"}}},
			Intentions: &Intentions{Rules: []Rule{rule, lower}, Default: anyAction.Draw(t, "default")},
		}
		caller, r := identity.ID{Namespace: "default", Service: "web"}, &httprule.Request{Path: anyPath.Draw(t, "path")}
		want := s.Intentions.Default == Allow
		for _, p := range slices.Backward(rule.Permissions) {
			if prefix := p.Match.Path.Prefix; len(r.Path) >= len(prefix) && r.Path[:len(prefix)] == prefix {
				want = p.Action == Allow
			}
		}
		if got := s.AuthorizeRequest(caller, r); got.Allowed != want || want == (got.Reason != "") {
			t.Fatalf("got %+v", got)
		}
		if s.Authorize(caller).Allowed || want && !s.AuthorizeSome(caller).Allowed {
			t.Fatal("a TCP connection was allowed, or an HTTP one was not")
		}
	})
}

func TestFirstMatchingRuleSharesRequestsByWeight(t *testing.T) {
	route := Route{Resolvers: make([]Resolver, 3), Rules: []RouteRule{
		{Match: httprule.Match{Methods: []string{"PUT"}}, Splits: []Split{{Weight: WholeWeight, Resolver: 2}}},
		{Splits: []Split{{Weight: 1}, {Weight: WholeWeight - 1, Resolver: 1}}},
	}}
	for method, want := range map[string][3]int{"PUT": {0, 0, WholeWeight}, "GET": {1, WholeWeight - 1, 0}} {
		var got [3]int
		for random := range uint64(WholeWeight) {
			choice, _ := route.Choose(&httprule.Request{Method: method}, random)
			got[choice.Split.Resolver]++
		}
		if got != want {
			t.Errorf("%s was shared %v, want %v", method, got, want)
		}
	}
}

func atPort(port int) netip.AddrPort { return netip.AddrPortFrom(address.Loopback, uint16(port)) }

func TestPickTriesEachInstanceOnceAndTheBestFirst(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r := Resolver{Balancing: rapid.SampledFrom([]Balancing{RoundRobin, LeastConnections, Hash}).Draw(t, "balancing")}
		loads, rank := map[netip.AddrPort]Load{}, map[netip.AddrPort]int{}
		for target := range rapid.IntRange(0, 3).Draw(t, "targets") {
			r.Targets = append(r.Targets, Target{})
			for range rapid.IntRange(0, MaxAttempts).Draw(t, "instances") {
				at, load := atPort(len(loads)+1), Load{Open: rapid.IntRange(0, 3).Draw(t, "open"), Failing: rapid.Bool().Draw(t, "failing"), Ejected: rapid.Bool().Draw(t, "ejected")}
				r.Targets[target].Instances = append(r.Targets[target].Instances, Instance{at, rapid.IntRange(1, 3).Draw(t, "weight")})
				loads[at], rank[at] = load, map[bool]int{true: 100}[load.Ejected]+10*target+map[bool]int{true: 1}[load.Failing]
			}
		}
		for len(rank) > 0 {
			attempt, found := r.Pick(rapid.Uint64().Draw(t, "turn"), "key", func(_ *Target, at netip.AddrPort) Load { return loads[at] })
			if got, untried := rank[attempt.Address]; !found || !untried || got != slices.Min(slices.Collect(maps.Values(rank))) {
				t.Fatalf("got %v of %v", attempt.Address, rank)
			}
			loads[attempt.Address] = Load{Tried: true}
			delete(rank, attempt.Address)
		}
		if attempt, found := r.Pick(0, "", func(_ *Target, at netip.AddrPort) Load { return loads[at] }); found {
			t.Fatalf("%v was picked twice", attempt.Address)
		}
	})
}

func TestHashSharesKeysByWeightAndMovesFewOfThem(t *testing.T) {
	const keys = 8000
	all := []Instance{{atPort(1), 1}, {atPort(2), 1}, {atPort(3), 2}}
	pick := func(instances []Instance, key int) uint16 {
		r := Resolver{Balancing: Hash, Targets: []Target{{Instances: instances}}}
		attempt, _ := r.Pick(uint64(len(instances)), fmt.Sprint("user", key), func(*Target, netip.AddrPort) Load { return Load{} })
		return attempt.Address.Port()
	}
	shares := map[uint16]int{}
	for key := range keys {
		port := pick(all, key)
		if shares[port]++; port != 1 && pick(all[1:], key) != port {
			t.Fatalf("key %d moved although its instance stayed", key)
		}
	}
	for _, instance := range all {
		if got, want := shares[instance.Address.Port()], keys/4*instance.Weight; got < want*9/10 || got > want*11/10 {
			t.Errorf("the shares are %v", shares)
		}
	}
}

func TestEjection(t *testing.T) {
	// Each character is a response: fine, a 500, or a gateway's error.
	for _, c := range []struct {
		ejection  Ejection
		responses string
		want      bool
	}{
		{Ejection{}, "5g555", true}, {Ejection{}, "5555.5555", false},
		{Ejection{Failures: Threshold{Count: 2}}, "55", true}, {Ejection{Failures: Threshold{Percent: new(0)}}, "55555", false},
		{Ejection{GatewayFailures: Threshold{Count: 2}}, "gg", false}, {Ejection{GatewayFailures: Threshold{Count: 2, Percent: new(51)}}, "gg", true},
	} {
		var h Health
		due := false
		for _, response := range c.responses {
			due = c.ejection.Record(&h, response != '.', response == 'g', 50) || due
		}
		if due != c.want {
			t.Errorf("%+v: got %t", c, due)
		}
	}

	var h Health
	var e Ejection
	now := time.Now()
	if e.Eject(&h, now, 1, 19) != 0 || (Ejection{MaxPercent: new(0)}).Eject(&h, now, 0, 100) != 0 || e.Eject(new(Health), now, 1, 20) == 0 {
		t.Error("want a tenth of the instances ejected at most, or one")
	}
	for i := 1; i < 15; i++ {
		want := min(time.Duration(i)*30*time.Second, 5*time.Minute)
		if got := e.Eject(&h, now, 0, 2); got != want || !h.Ejected(now.Add(want-1)) || h.Ejected(now.Add(want)) {
			t.Fatalf("ejection %d lasts %s, want %s", i, got, want)
		}
		now = now.Add(want)
	}
	if got := e.Eject(&h, now.Add(time.Hour), 0, 2); got != 30*time.Second {
		t.Errorf("after a good hour it lasts %s", got)
	}
}
