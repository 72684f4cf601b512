package proxy

import (
	"runtime"
	"runtime/debug"
	"time"
)

const trimInterval = 30 * time.Second

// trimmer says when to give memory back. Go would keep what a burst of work has taken
// for minutes, and 4 MiB of it for good.
type trimmer struct {
	// These are the bytes that had been allocated at the last look, and at the last trim.
	seen, trimmed uint64
}

// isDue is true once work has left garbage, and has then all but stopped.
func (t *trimmer) isDue(allocated uint64) bool {
	const quiet, worthwhile = 256 << 10, 1 << 20
	due := allocated-t.seen < quiet && allocated-t.trimmed > worthwhile
	if t.seen = allocated; due {
		t.trimmed = allocated
	}
	return due
}

func trimWhenQuiet() {
	var t trimmer
	var stats runtime.MemStats
	for range time.Tick(trimInterval) {
		if runtime.ReadMemStats(&stats); t.isDue(stats.TotalAlloc) {
			runtime.GC() // a pool keeps its buffers through one collection
			debug.FreeOSMemory()
		}
	}
}
