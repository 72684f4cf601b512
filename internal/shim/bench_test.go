package shim

import (
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// BenchmarkStart times Start, and gives it as a multiple of starting this binary
// and having it exit, which is the floor.
func BenchmarkStart(b *testing.B) {
	k := newTask(b, "exec sleep 1000")
	k.spec.StdoutPath, k.spec.StderrPath = os.DevNull, os.DevNull
	var start, destroy, floor time.Duration
	timed := func(total *time.Duration, f func() error) {
		began := time.Now()
		testkit.Must(b, f())
		*total += time.Since(began)
	}
	for b.Loop() {
		var p *Process
		timed(&start, func() (err error) { p, err = forkAndStart(b.Context(), k.dir, k.spec); return err })
		timed(&destroy, p.Destroy)
		timed(&floor, exec.CommandContext(b.Context(), "/proc/self/exe", "probe", "exit").Run)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(start.Seconds()*1000/float64(b.N), "ms/start")
	b.ReportMetric(destroy.Seconds()*1000/float64(b.N), "ms/destroy")
	b.ReportMetric(float64(start)/float64(floor), "start/floor")
}
