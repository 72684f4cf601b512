package main

import (
	"testing"
	"time"
)

func TestOnlyAReloadForRootsMayWaitForConsul(t *testing.T) {
	for name, c := range map[string]struct {
		serialOnDisk string
		consulAway   bool
		want         int
	}{
		"roots, Consul away": {"1", true, 0},
		"roots, Consul up":   {"1", false, 1},
		"leaf, Consul away":  {"2", true, 1},
	} {
		checker, here := newChecker(t), &node{}
		if c.consulAway {
			checker.outage(consulAway, here)
		}
		w := &watch{
			peer: &peer{node: here}, loaded: "old", serials: map[string]string{"old": "1"},
			onDisk: bundle{digest: "new", serial: c.serialOnDisk},
		}
		now := time.Now()
		checker.lookAtReload(w, now)
		checker.lookAtReload(w, now.Add(grace+time.Second))
		if got := checker.counts[reloadOwed]; got != c.want {
			t.Errorf("%s: %d reloads counted as owed, want %d", name, got, c.want)
		}
	}
}
