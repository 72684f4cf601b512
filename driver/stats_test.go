package driver

import (
	"testing"

	"github.com/prometheus/procfs"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestHostHasASpeedWhereTheKernelGivesOne(t *testing.T) {
	proc, err := procfs.NewDefaultFS()
	testkit.Must(t, err)
	cores, err := proc.CPUInfo()
	testkit.Must(t, err)
	// The speed itself changes from one moment to the next.
	if got := hostMHz(); (got > 100) != (cores[0].CPUMHz > 100) {
		t.Errorf("got %g MHz, and the kernel says %g", got, cores[0].CPUMHz)
	}
}
