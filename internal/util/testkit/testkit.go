// Package testkit holds the helpers that tests in every package need.
package testkit

import (
	"os"
	"testing"
)

// Failer is the part of testing.TB that the benchmark and the soak also have.
type Failer interface {
	Helper()
	Fatalf(format string, args ...any)
}

// Must ends the test on an error.
func Must(t Failer, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// NeedRoot skips the test for other users, or fails it under CI=true.
func NeedRoot(t testing.TB, why string) {
	t.Helper()
	switch {
	case os.Geteuid() == 0:
	case os.Getenv("CI") == "true":
		t.Fatalf("this test needs root (%s), and CI may not skip it", why)
	default:
		t.Skipf("needs root: %s", why)
	}
}
