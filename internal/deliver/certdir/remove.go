package certdir

import "github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"

// Published reports whether a task's directory holds a bundle, of whatever age.
func Published(allocDir, task string) bool {
	tls, err := taskfs.OpenDir(allocDir, task, "secrets", dirName)
	if err != nil {
		return false
	}
	defer tls.Close()
	return currentDir(tls) != ""
}

// Remove undoes Publish.
func (d *Dir) Remove() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	secrets, err := taskfs.OpenDir(d.allocDir, d.task, "secrets")
	if err != nil {
		return err
	}
	defer secrets.Close()
	return secrets.Discard(dirName, d.Owner.UID)
}
