// Package taskfstest makes what a task can leave in its directories, for tests
// of code that must not be steered by it.
package taskfstest

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// Outside is a directory that no code under test has reason to touch.
type Outside struct {
	Dir string
	// File is a regular file in Dir, and Content what it holds.
	File, Content string
}

// NewOutside returns a directory, and fails the test if anything in it has
// changed by the test's end.
func NewOutside(t *testing.T) Outside {
	t.Helper()
	dir := t.TempDir()
	outside := Outside{Dir: dir, File: filepath.Join(dir, "file"), Content: "not the task's"}
	testkit.Must(t, os.WriteFile(outside.File, []byte(outside.Content), 0o640))
	before := describe(t, dir)
	t.Cleanup(func() {
		if after := describe(t, dir); after != before {
			t.Errorf("a directory outside the task's changed from\n%sto\n%s", before, after)
		}
	})
	return outside
}

func describe(t *testing.T, dir string) string {
	t.Helper()
	var text strings.Builder
	testkit.Must(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		content, _ := os.ReadFile(path) // none for a directory
		stat := info.Sys().(*syscall.Stat_t)
		fmt.Fprintf(&text, "%s %v %d:%d device %d %q\n", path, info.Mode(), stat.Uid, stat.Gid, stat.Dev, content)
		return nil
	}))
	return text.String()
}

// Leftovers returns, by description, ways to take a free path.
func (o Outside) Leftovers() map[string]func(path string) error {
	return map[string]func(string) error{
		"link to a file":      func(path string) error { return os.Symlink(o.File, path) },
		"link to a directory": func(path string) error { return os.Symlink(o.Dir, path) },
		"dangling link":       func(path string) error { return os.Symlink(filepath.Join(o.Dir, "new"), path) },
		"link to itself":      func(path string) error { return os.Symlink(path, path) },
		"hard link":           func(path string) error { return os.Link(o.File, path) },
		"pipe":                func(path string) error { return unix.Mkfifo(path, 0o666) },
		"socket":              func(path string) error { return unix.Mknod(path, unix.S_IFSOCK|0o666, 0) },
	}
}
