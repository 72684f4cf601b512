package consultest

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/hashicorp/consul/api"
)

// readLeaf asks as a plain user of consul/api would.
func readLeaf(t *testing.T, a *Agent, index uint64, patience time.Duration) (*api.LeafCert, error) {
	t.Helper()
	client, err := api.NewClient(&api.Config{Address: a.Addr, Scheme: "http", Token: "test"})
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	options := api.QueryOptions{WaitIndex: index, WaitTime: 10 * time.Millisecond}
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

func TestLeafIsNotRenewedUnwatched(t *testing.T) {
	t.Parallel()
	a := NewAgent(t)
	first := mustReadLeaf(t, a, 1)
	a.CA.Rotate(true)
	if mustReadLeaf(t, a, 1).CertPEM != first.CertPEM {
		t.Error("a request below the leaf's index renewed it")
	}
	if mustReadLeaf(t, a, first.ModifyIndex).CertPEM == first.CertPEM {
		t.Error("a request at the leaf's index did not renew it")
	}
}
