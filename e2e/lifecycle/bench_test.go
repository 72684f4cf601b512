package lifecycle_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// BenchmarkIdleShim measures the private memory of a real shim, when new and
// after many exec sessions, and counts how often its threads run in 20 idle seconds.
func BenchmarkIdleShim(b *testing.B) {
	for b.Loop() {
		r := newJob("leaf", serving).start(b, shared.Get(b))
		proc := fmt.Sprint("/proc/", r.shim(b))
		time.Sleep(2 * time.Second)
		b.ReportMetric(sumOf(b, proc+"/status", "RssAnon:")/1024, "MiB-new")
		for range 1000 {
			r.exec(b, "true")
		}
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
		testkit.Must(b, err)
		_, rest, _ := strings.Cut(string(status), "\n"+label)
		value, err := strconv.ParseFloat(strings.Fields(rest)[0], 64)
		testkit.Must(b, err)
		sum += value
	}
	return sum
}
