package state

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

const (
	privateDir fs.FileMode = 0o700

	fixOtherPath = "remove it, or set state_dir to another path"
)

// MakeDir creates state_dir if it is missing, then checks it.
func MakeDir(stateDir string) error {
	err := os.MkdirAll(filepath.Dir(stateDir), 0o755)
	if err == nil {
		err = os.Mkdir(stateDir, privateDir)
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return errfix.With(fmt.Errorf("create state_dir: %w", err), "set it to a path that the client's user can write")
	}
	return CheckDir(stateDir, os.Geteuid())
}

// CheckDir returns an error unless stateDir is a directory, not a link, that
// only the user uid can enter. If it is missing, the error wraps
// fs.ErrNotExist.
func CheckDir(stateDir string, uid int) error {
	return checkDir(stateDir, uid, func(mode fs.FileMode) bool { return mode == privateDir })
}

func checkDir(stateDir string, uid int, safe func(fs.FileMode) bool) error {
	stateDir = filepath.Clean(stateDir) // a final slash would follow a link
	info, err := os.Lstat(stateDir)
	if err != nil {
		return fmt.Errorf("check state_dir: %w", err)
	}
	stat, _ := info.Sys().(*syscall.Stat_t)
	switch {
	case info.Mode()&fs.ModeSymlink != 0:
		return errfix.With(fmt.Errorf("state_dir %s is a symbolic link", stateDir), "set state_dir to the directory itself")
	case !info.IsDir():
		return errfix.With(fmt.Errorf("state_dir %s is not a directory", stateDir), fixOtherPath)
	case int(stat.Uid) != uid:
		return errfix.With(fmt.Errorf("state_dir %s belongs to uid %d, not to the client's user (uid %d)", stateDir, stat.Uid, uid), fixOtherPath)
	case !safe(info.Mode().Perm()):
		return errfix.With(fmt.Errorf("state_dir %s has mode %04o but holds private keys", stateDir, info.Mode().Perm()), "run chmod 0700 on it")
	}
	return nil
}
