package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/account"
)

// sharedGroupName is what a task sees its allocation's group called.
const sharedGroupName = "nomad-alloc"

// addAccount shows a user that the host does not know in /etc/passwd and /etc/group.
// Many programs ask who they are, and stop if there is no answer.
func addAccount(c Config, home string, fds *taskfs.PathFDs) error {
	if strings.ContainsAny(home, ":\n") {
		home = "/" // the file has no way to escape these
	}
	u := c.User
	user := fmt.Sprintf("%s:x:%d:%d:Nomad task:%s:/bin/sh\n", u.Name, u.UID, u.GID, home)
	groups := fmt.Sprintf("%s:x:%d:\n", u.Name, u.GID)
	if i := slices.IndexFunc(u.Groups, account.IsSharedGroup); i >= 0 {
		groups += fmt.Sprintf("%s:x:%d:%s\n", sharedGroupName, u.Groups[i], u.Name)
	}
	return errors.Join(appendInView("/etc/passwd", user, c.AccountDir, fds), appendInView("/etc/group", groups, c.AccountDir, fds))
}

// appendInView replaces a file, for the task alone, with a copy in dir that has more lines.
func appendInView(path, lines, dir string, fds *taskfs.PathFDs) error {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // there is nothing to mount on
	} else if err != nil {
		return err
	}
	if len(text) > 0 && text[len(text)-1] != '\n' {
		text = append(text, '\n')
	}
	extended := filepath.Join(dir, filepath.Base(path))
	if err := os.WriteFile(extended, append(text, lines...), 0o644); err != nil {
		return fmt.Errorf("write the task's %s: %w", path, err)
	}
	if err := replaceFile(path, extended, fds); err != nil {
		return err
	}
	return remount(path, unix.MS_RDONLY)
}
