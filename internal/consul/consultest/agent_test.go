package consultest

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// readLeaf asks as a plain user of consul/api would.
func readLeaf(t *testing.T, a *Agent, index uint64, timeout time.Duration) (*api.LeafCert, error) {
	t.Helper()
	client, err := api.NewClient(&api.Config{Address: a.Addr, Scheme: "http", Token: "test"})
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	defer cancel()
	options := api.QueryOptions{WaitIndex: index, WaitTime: 500 * time.Millisecond}
	leaf, _, err := client.Agent().ConnectCALeaf("web", options.WithContext(ctx))
	return leaf, err
}

func mustReadLeaf(t *testing.T, a *Agent, index uint64) *api.LeafCert {
	t.Helper()
	leaf, err := readLeaf(t, a, index, time.Minute)
	if err != nil {
		t.Fatal(err)
	}
	return leaf
}

func TestNaiveRequestHangsAfterAWatch(t *testing.T) {
	t.Parallel()
	a := NewAgent(t)
	a.SetFaults(Faults{HangAfterWatch: true})
	first := mustReadLeaf(t, a, 0)
	mustReadLeaf(t, a, 0) // nothing has watched yet
	mustReadLeaf(t, a, first.ModifyIndex)

	if _, err := readLeaf(t, a, 0, time.Second); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a request with no index returned %v, want it to hang", err)
	}
	if got := mustReadLeaf(t, a, 1); got.CertPEM != first.CertPEM {
		t.Error("a request at index 1 did not get the cached leaf")
	}
}

func TestOnlyConsul17RenewsALeafUnasked(t *testing.T) {
	t.Parallel()
	OnEachRelease(t, func(t *testing.T, a *Agent) {
		first := mustReadLeaf(t, a, 1)
		a.CA.Rotate(true)
		renewedAt := func(index uint64) func() bool {
			return func() bool { return mustReadLeaf(t, a, index).CertPEM != first.CertPEM }
		}
		if a.Release() == Consul17 {
			if !wait.Poll(time.Minute, renewedAt(1)) {
				t.Error("the leaf was not renewed in the background")
			}
			return
		}
		if renewedAt(1)() {
			t.Error("a request below the leaf's index renewed it")
		}
		if !wait.Poll(time.Minute, renewedAt(first.ModifyIndex)) {
			t.Error("a request at the leaf's index did not renew it")
		}
	})
}

func TestOnlyConsul116GivesACachedLeafToAnotherToken(t *testing.T) {
	t.Parallel()
	OnEachRelease(t, func(t *testing.T, a *Agent) {
		a.Grant("test", "web")
		mustReadLeaf(t, a, 1)
		a.Revoke("test")
		mustReadLeaf(t, a, 1) // no release checks the token for a cached leaf

		client, err := api.NewClient(&api.Config{Address: a.Addr, Scheme: "http", Token: "anonymous"})
		if err != nil {
			t.Fatal(err)
		}
		_, _, err = client.Agent().ConnectCALeaf("web", &api.QueryOptions{WaitIndex: 1})
		if given := err == nil; given != (a.Release() == Consul116) {
			t.Errorf("a request without rights got the error %v", err)
		}
	})
}
