//go:build race

package shim

// raceSettings make a data race in a shim fail the test that started it.
var raceSettings = []string{"GORACE=halt_on_error=1 atexit_sleep_ms=0"}
