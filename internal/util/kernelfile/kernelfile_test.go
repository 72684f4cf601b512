package kernelfile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestFileOfManyPagesIsReadWhole(t *testing.T) {
	path, want := filepath.Join(t.TempDir(), "cgroup.procs"), strings.Repeat("4194304\n", 1000)
	testkit.Must(t, os.WriteFile(path, []byte(want), 0o600))
	if got, err := Read(path); got != want || err != nil {
		t.Errorf("got %d bytes and %v, want %d", len(got), err, len(want))
	}
}

func TestErrorKeepsItsCauseAndNamesTheFile(t *testing.T) {
	if _, err := Read("/proc/absent"); !errors.Is(err, fs.ErrNotExist) || !strings.Contains(err.Error(), "/proc/absent") {
		t.Errorf("got %v", err)
	}
}
