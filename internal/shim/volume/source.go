package volume

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// maxLinks is the kernel's own limit for one path.
const maxLinks = 40

// openSource follows a link only where root alone could have put it. One volume
// may lie within another, and a task may have replaced it there.
func openSource(path string, fds *taskfs.PathFDs) (taskfs.PathFD, error) {
	for range maxLinks {
		source, redirected, err := openUntilLink(path, fds)
		if redirected == "" {
			return source, err
		}
		path = redirected
	}
	return taskfs.PathFD{}, &fs.PathError{Op: "open", Path: path, Err: unix.ELOOP}
}

// openUntilLink opens path, or returns it with its first link replaced by the target.
func openUntilLink(path string, fds *taskfs.PathFDs) (at taskfs.PathFD, redirected string, err error) {
	if at, err = fds.Open("/", 0); err != nil {
		return at, "", err
	}
	names := strings.FieldsFunc(filepath.Clean(path), func(r rune) bool { return r == '/' })
	for i, name := range names {
		parent := at
		if at, err = fds.OpenBeneath(parent, name); err == nil {
			continue
		} else if !errors.Is(err, taskfs.ErrLink) {
			return at, "", err
		}
		if parent.Stat.Uid != 0 || parent.Stat.Mode&0o022 != 0 {
			return at, "", errfix.With(fmt.Errorf("%s is a symbolic link, in a directory that is not root's alone", filepath.Join(parent.Path, name)),
				"remove the link, or give the volume its real path")
		}
		target, err := os.Readlink(parent.ProcPath() + "/" + name)
		if err != nil {
			return at, "", err
		}
		if !filepath.IsAbs(target) {
			target = filepath.Join(parent.Path, target)
		}
		return at, filepath.Join(target, filepath.Join(names[i+1:]...)), nil
	}
	return at, "", nil
}
