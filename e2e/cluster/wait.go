package cluster

import (
	"errors"
	"os"
	"strconv"
	"time"
)

const (
	defaultTimeout = 60 * time.Second
	pollInterval   = 50 * time.Millisecond
)

// Scale multiplies d by LEAF_E2E_TIME_SCALE: above 1 on a slow machine, below 1
// to fail fast while debugging.
func Scale(d time.Duration) time.Duration {
	factor, err := strconv.ParseFloat(os.Getenv("LEAF_E2E_TIME_SCALE"), 64)
	if err != nil || factor <= 0 {
		return d
	}
	return time.Duration(float64(d) * factor)
}

// Eventually polls check until it returns nil, and fails t with its last error
// after a minute.
func Eventually(t TB, what string, check func() error) {
	t.Helper()
	Within(t, defaultTimeout, what, check)
}

// Until is Eventually for a condition that has no reason to give.
func Until(t TB, what string, done func() bool) {
	t.Helper()
	Eventually(t, what, func() error {
		if !done() {
			return errors.New("not yet")
		}
		return nil
	})
}

// Within is Eventually with a limit of its own, which it scales.
func Within(t TB, limit time.Duration, what string, check func() error) {
	t.Helper()
	start := time.Now()
	for {
		err := check()
		if err == nil {
			return
		}
		waited := time.Since(start)
		if waited > Scale(limit) || errors.As(err, new(hopeless)) {
			t.Fatalf("waited %s for %s: %v", waited.Round(100*time.Millisecond), what, err)
		}
		// Long waits poll less often, to leave the processors to the agents.
		time.Sleep(max(Scale(pollInterval), min(waited/20, time.Second)))
	}
}

// GiveUp marks a check's error as final, so that the wait fails at once.
func GiveUp(err error) error { return hopeless{err} }

type hopeless struct{ error }
