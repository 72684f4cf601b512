package cluster

import "testing"

// These clusters have no agents, so the rule is cheap to test.
func TestSecondClusterIsRefusedWhileTheFirstIsInUse(t *testing.T) {
	first := New(t)
	second := &program{}
	runUntilFatal(func() { New(second) })
	if !second.Failed() {
		t.Error("a second cluster started beside the first")
	}

	first.users.Add(-1) // as a shared cluster is between tests
	New(t)
	if !first.closed.Load() {
		t.Error("an idle cluster was left running beside the next")
	}
}
