package workloadapi

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"syscall"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// Variable tells a client where the socket is.
const Variable = "SPIFFE_ENDPOINT_SOCKET"

// maxPath is what a socket's address has room for.
const maxPath = 107

// Link is a short way to a task's secrets/. It grants nothing, since the task follows it
// with its own rights and in its own view. Task handles hold it, so the tags are a stored format.
type Link struct {
	Path   string `json:"path"`
	Target string `json:"target"`
}

// NewLink returns a link in dir, or nil if clients can dial the socket in secretsDir.
// unique is any text that only this task has.
func NewLink(secretsDir, dir, unique string) *Link {
	// Clients differ in whether they decode the escapes of a URL.
	path := filepath.Join(secretsDir, SocketName)
	if len(path) <= maxPath && (&url.URL{Path: path}).EscapedPath() == path {
		return nil
	}
	return &Link{Path: filepath.Join(dir, fmt.Sprintf("%.12x", sha256.Sum256([]byte(unique)))), Target: secretsDir}
}

// Address returns the value of Variable. link may be nil.
func Address(secretsDir string, link *Link) string {
	if link != nil {
		secretsDir = link.Path
	}
	return "unix://" + filepath.Join(secretsDir, SocketName)
}

func (l *Link) make() error {
	dir := filepath.Dir(l.Path)
	if err := makeLinkDir(dir); err != nil {
		return err
	}
	if target, err := os.Readlink(l.Path); err == nil && target == l.Target {
		return nil
	}
	l.Remove()
	return os.Symlink(l.Target, l.Path)
}

// makeLinkDir checks the owner, since an ordinary user's directory may be in /tmp.
func makeLinkDir(dir string) error {
	const searchable = 0o711
	if err := os.Mkdir(dir, searchable); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	info, err := os.Lstat(dir)
	switch {
	case err != nil:
		return err
	case !info.IsDir() || int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid():
		return errfix.With(fmt.Errorf("%s is not a directory of the client's user", dir), "remove it")
	case info.Mode().Perm() != searchable:
		return os.Chmod(dir, searchable) // whatever the agent's umask
	}
	return nil
}

// Remove is for a task that has ended.
func (l *Link) Remove() { _ = os.Remove(l.Path) }
