package taskfs

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// Nomad's log collector opens its end of a pipe in the background, so it can
// be a moment behind the start of the task.
const (
	collectorTimeout = 5 * time.Second
	collectorPoll    = 2 * time.Millisecond
)

// OpenLog opens, for writing, the null device or a pipe that Nomad made in
// <allocation>/alloc/logs. The file is in blocking mode, as programs expect of
// their output. A pipe that finds no reader within five seconds is an error.
func OpenLog(path string) (*os.File, error) {
	if path == os.DevNull {
		return os.OpenFile(path, os.O_WRONLY, 0)
	}
	logs := filepath.Dir(path)
	shared := filepath.Dir(logs)
	dir, err := OpenDir(filepath.Dir(shared), filepath.Base(shared), filepath.Base(logs))
	if err != nil {
		return nil, fmt.Errorf("open the task's log pipe: %w", err)
	}
	defer dir.Close()

	deadline := time.Now().Add(collectorTimeout)
	for {
		fd, _, err := dir.open(filepath.Base(path), unix.S_IFIFO, unix.O_WRONLY)
		switch {
		case err == nil:
			return blockingFile(fd, path)
		case !errors.Is(err, unix.ENXIO):
			return nil, fmt.Errorf("open the task's log pipe: %w", err)
		case time.Now().After(deadline):
			return nil, fmt.Errorf("open the task's log pipe: Nomad's log collector is not reading %s", path)
		}
		time.Sleep(collectorPoll)
	}
}

func blockingFile(fd int, path string) (*os.File, error) {
	if err := unix.SetNonblock(fd, false); err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("put %s in blocking mode: %w", path, err)
	}
	return os.NewFile(uintptr(fd), path), nil
}
