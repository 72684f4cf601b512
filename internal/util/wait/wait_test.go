package wait

import (
	"math"
	"testing"
	"time"
)

func TestBackoffDoublesToItsLimitWithJitter(t *testing.T) {
	for failures, most := range map[int]time.Duration{1: time.Second, 2: 2 * time.Second, 6: 32 * time.Second, 7: time.Minute, math.MaxInt: time.Minute} {
		seen := map[time.Duration]bool{}
		for range 100 {
			delay := Backoff(failures, time.Second, time.Minute)
			if seen[delay] = true; delay < most/2 || delay > most {
				t.Fatalf("after %d failures: %s, want from half of %s to all of it", failures, delay, most)
			}
		}
		if len(seen) < 50 {
			t.Errorf("after %d failures: only %d different delays in 100", failures, len(seen))
		}
	}
}
