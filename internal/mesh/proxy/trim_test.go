package proxy

import "testing"

func TestMemoryIsGivenBackOnceAfterEachBurst(t *testing.T) {
	var trim trimmer
	var allocated uint64
	for i, step := range []struct {
		kib uint64
		due bool
	}{{400, false}, {0, false}, {9000, false}, {9000, false}, {10, true}, {10, false}, {2000, false}, {0, true}} {
		if allocated += step.kib << 10; trim.isDue(allocated) != step.due {
			t.Errorf("look %d: want due = %t", i, step.due)
		}
	}
}
