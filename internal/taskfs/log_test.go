package taskfs

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs/taskfstest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func logPath(t *testing.T) string {
	t.Helper()
	logs := filepath.Join(t.TempDir(), "alloc", "logs")
	testkit.Must(t, os.MkdirAll(logs, 0o777))
	return filepath.Join(logs, ".web.stdout.fifo")
}

func collect(t *testing.T, path string) *os.File {
	t.Helper()
	collector, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	testkit.Must(t, err)
	t.Cleanup(func() { _ = collector.Close() })
	return collector
}

func TestOpenLogWaitsForALateCollector(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := logPath(t)
		testkit.Must(t, unix.Mkfifo(path, 0o600))
		collector := make(chan *os.File, 1)
		time.AfterFunc(time.Second, func() { collector <- collect(t, path) })

		log, err := OpenLog(path)
		testkit.Must(t, err)
		raw, err := log.SyscallConn()
		testkit.Must(t, err)
		testkit.Must(t, raw.Control(func(fd uintptr) {
			if flags, _ := unix.FcntlInt(fd, unix.F_GETFL, 0); flags&(unix.O_NONBLOCK|unix.O_ACCMODE) != unix.O_WRONLY {
				t.Errorf("the pipe's flags are %#o, want blocking and write-only", flags)
			}
		}))
		_, err = log.WriteString("output")
		testkit.Must(t, err)
		testkit.Must(t, log.Close())
		if got, err := io.ReadAll(<-collector); string(got) != "output" {
			t.Errorf("the collector read %q, %v", got, err)
		}
	})
}

func TestOpenLogTakesTheNullDevice(t *testing.T) {
	log, err := OpenLog(os.DevNull)
	testkit.Must(t, err)
	testkit.Must(t, log.Close())
}

func TestOpenLogRefusesAllButAPipeThatIsRead(t *testing.T) {
	elsewhere := logPath(t)
	testkit.Must(t, unix.Mkfifo(elsewhere, 0o600))
	collect(t, elsewhere)
	replace := func(dir, target string) error {
		if err := os.RemoveAll(dir); err != nil {
			return err
		}
		return os.Symlink(target, dir)
	}

	leftovers := taskfstest.NewOutside(t).Leftovers()
	leftovers["regular file"] = func(path string) error { return os.WriteFile(path, nil, 0o600) }
	leftovers["link to the null device"] = func(path string) error { return os.Symlink(os.DevNull, path) }
	leftovers["link to another pipe"] = func(path string) error { return os.Symlink(elsewhere, path) }
	leftovers["hard link to another pipe"] = func(path string) error { return os.Link(elsewhere, path) }
	leftovers["link for logs"] = func(path string) error { return replace(filepath.Dir(path), filepath.Dir(elsewhere)) }
	leftovers["link for alloc"] = func(path string) error {
		return replace(filepath.Dir(filepath.Dir(path)), filepath.Dir(filepath.Dir(elsewhere)))
	}
	for kind, leave := range leftovers {
		t.Run(kind, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				path := logPath(t)
				testkit.Must(t, leave(path))
				if _, err := OpenLog(path); err == nil || !strings.Contains(err.Error(), "log pipe") {
					t.Errorf("OpenLog: %v, want a refusal", err)
				}
			})
		})
	}
}
