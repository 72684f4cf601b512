package shim

import (
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// BenchmarkStart times Start, and gives it as a multiple of starting this binary
// and having it exit, which is the floor.
func BenchmarkStart(b *testing.B) {
	k := newTask(b, "exec sleep 1000")
	k.spec.StdoutPath, k.spec.StderrPath = os.DevNull, os.DevNull
	var start, destroy, floor time.Duration
	timed := func(total *time.Duration, f func() error) {
		began := time.Now()
		must(b, f())
		*total += time.Since(began)
	}
	for b.Loop() {
		var p *Process
		timed(&start, func() (err error) { p, err = Start(b.Context(), k.dir, k.spec); return err })
		timed(&destroy, p.Destroy)
		timed(&floor, exec.CommandContext(b.Context(), "/proc/self/exe", "probe", "exit").Run)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(start.Seconds()*1000/float64(b.N), "ms/start")
	b.ReportMetric(destroy.Seconds()*1000/float64(b.N), "ms/destroy")
	b.ReportMetric(float64(start)/float64(floor), "start/floor")
}

// BenchmarkIdle measures a shim's private memory, when new and after many script
// checks, and counts how often its threads run in 20 idle seconds.
func BenchmarkIdle(b *testing.B) {
	for b.Loop() {
		p := newTask(b, "exec sleep 1000").start()
		proc := "/proc/" + strconv.Itoa(p.Ref().PID)
		time.Sleep(2 * time.Second)
		b.ReportMetric(sumOf(b, proc+"/status", "RssAnon:")/1024, "MiB-new")
		for range 1000 {
			inside(b, p, "true")
		}
		must(b, p.Restart(b.Context(), unix.SIGKILL, 0))
		time.Sleep(2 * time.Second)
		b.ReportMetric(sumOf(b, proc+"/status", "RssAnon:")/1024, "MiB-used")
		before := sumOf(b, proc+"/task/*/status", "voluntary_ctxt_switches:")
		time.Sleep(20 * time.Second)
		b.ReportMetric(sumOf(b, proc+"/task/*/status", "voluntary_ctxt_switches:")-before, "wakeups")
	}
	b.ReportMetric(0, "ns/op")
}

func sumOf(b *testing.B, pattern, label string) (sum float64) {
	paths, _ := filepath.Glob(pattern)
	if len(paths) == 0 {
		b.Fatalf("nothing at %s", pattern)
	}
	for _, path := range paths {
		status, err := os.ReadFile(path)
		must(b, err)
		_, rest, _ := strings.Cut(string(status), "\n"+label)
		value, err := strconv.ParseFloat(strings.Fields(rest)[0], 64)
		must(b, err)
		sum += value
	}
	return sum
}
