package record

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

const privateDir fs.FileMode = 0o700

// MakeDir creates state_dir if it is missing, then checks it.
func MakeDir(stateDir string) error {
	err := os.MkdirAll(filepath.Dir(stateDir), 0o755)
	if err == nil {
		err = os.Mkdir(stateDir, privateDir)
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("create state_dir (set it to a path that the client's user can write): %w", err)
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
		return fmt.Errorf("state_dir %s is a symbolic link; set state_dir to the directory itself", stateDir)
	case !info.IsDir():
		return fmt.Errorf("state_dir %s is not a directory; remove it, or set state_dir to another path", stateDir)
	case int(stat.Uid) != uid:
		return fmt.Errorf("state_dir %s belongs to uid %d, not to the client's user (uid %d); remove it, or set state_dir to another path",
			stateDir, stat.Uid, uid)
	case !safe(info.Mode().Perm()):
		return fmt.Errorf("state_dir %s has mode %04o but holds private keys; run chmod 0700 on it", stateDir, info.Mode().Perm())
	}
	return nil
}
