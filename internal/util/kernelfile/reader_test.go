package kernelfile

import (
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func textOf(r *Reader, dir, name string) (got string, err error) {
	err = r.Read(dir, name, func(text []byte) { got = string(text) })
	return got, err
}

func TestReaderKeepsAFileOpenUntilItIsClosed(t *testing.T) {
	var r Reader
	dir := t.TempDir()
	path := filepath.Join(dir, "memory.current")
	for _, want := range []string{"4096\n", "0\n"} {
		testkit.Must(t, os.WriteFile(path, []byte(want), 0o600))
		if got, err := textOf(&r, dir, "memory.current"); got != want || err != nil {
			t.Errorf("got %q and %v, want %q", got, err, want)
		}
	}
	testkit.Must(t, os.Remove(path))
	if _, err := textOf(&r, dir, "memory.current"); err != nil {
		t.Errorf("the file was opened again: %v", err)
	}
	r.Close()
	if _, err := textOf(&r, dir, "memory.current"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("got %v after Close, want the file to be missing", err)
	}
}

// The file of a process that has ended fails as that of a removed cgroup does.
func TestReaderOpensAFileAgainAfterAFailure(t *testing.T) {
	var r Reader
	defer r.Close()
	child := exec.CommandContext(t.Context(), "sleep", "60")
	testkit.Must(t, child.Start())
	dir := filepath.Join(t.TempDir(), "task")
	testkit.Must(t, os.Symlink("/proc/"+strconv.Itoa(child.Process.Pid), dir))
	_, err := textOf(&r, dir, "stat")
	testkit.Must(t, errors.Join(err, child.Process.Kill()))
	_ = child.Wait() // it was killed
	if got, err := textOf(&r, dir, "stat"); err == nil {
		t.Errorf("got %q from a file that has gone", got)
	}
	testkit.Must(t, errors.Join(os.Remove(dir), os.Symlink("/proc/self", dir)))
	if _, err := textOf(&r, dir, "stat"); err != nil {
		t.Errorf("the file that took its name was not read: %v", err)
	}
}
