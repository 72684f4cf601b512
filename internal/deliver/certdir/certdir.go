// Package certdir publishes a task's certificate, key and roots as one bundle.
//
//	secrets/tls/cert.pem -> ..data/cert.pem
//	secrets/tls/..data   -> ..leaf-XXXX
//
// Each bundle gets a new directory, and one rename makes it current, so a crash
// leaves the old bundle or the new one. A reader that opens two files across that
// rename can still mix bundles; combined.pem, or resolving ..data once, avoids it.
// Nothing is synced to disk: the caller publishes again at every start.
package certdir

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"sync"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

const dataLink = "..data"

// Options say whose the files are, and which there are.
type Options struct {
	Owner taskfs.Owner
	// KeyPerms is the mode of each file that holds the key; 0600 if zero.
	KeyPerms fs.FileMode
	// PKCS12 adds Java's two stores.
	PKCS12 *config.PKCS12
}

// Dir is one task's secrets/tls. It holds no descriptor between calls, which
// would keep Nomad from unmounting secrets/. It is safe for concurrent use.
type Dir struct {
	Options

	allocDir, task string
	// beforeStep lets tests crash between any two changes to the directory.
	beforeStep func()

	mu       sync.Mutex
	rendered identity.Fingerprint
	files    []file
	retired  []retiredDir
}

// New returns the directory <allocDir>/<task>/secrets/tls. It touches nothing.
func New(allocDir, task string, o Options) *Dir {
	o.KeyPerms = cmp.Or(o.KeyPerms, defaultKeyPerms)
	return &Dir{allocDir: allocDir, task: task, Options: o, beforeStep: func() {}}
}

// Publish makes the directory hold bundle, repairing any damage, and reports
// whether that changed what the task sees. After an error the files that were
// there still are. Other files in the directory are left alone.
func (d *Dir) Publish(bundle *identity.Bundle) (written bool, err error) {
	secrets, err := taskfs.OpenDir(d.allocDir, d.task, "secrets")
	if err != nil {
		return false, fmt.Errorf("write the certificate files: %w", err)
	}
	defer secrets.Close()
	return d.PublishIn(secrets, bundle)
}

// PublishIn is Publish for a caller that has opened and checked secrets/ itself.
func (d *Dir) PublishIn(secrets *taskfs.Dir, bundle *identity.Bundle) (written bool, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()

	written, err = d.publish(secrets, bundle)
	switch {
	case isFull(err):
		return written, fmt.Errorf("write the certificate files: secrets/ of task %q is full; "+
			"delete files there or raise resources.secrets: %w", d.task, err)
	case err != nil:
		return written, fmt.Errorf("write the certificate files: %w", err)
	}
	return written, nil
}

func (d *Dir) publish(secrets *taskfs.Dir, bundle *identity.Bundle) (written bool, err error) {
	if fingerprint := bundle.Fingerprint(); fingerprint != d.rendered {
		files, err := render(bundle, d.Options)
		if err != nil {
			return false, err
		}
		d.files, d.rendered = files, fingerprint
	}
	tls, written, err := d.openTLS(secrets)
	if err != nil {
		return false, err
	}
	defer tls.Close()

	// The links come first, so that the very first bundle also appears at once.
	relinked, err := d.linkFiles(tls)
	written = written || relinked
	if err != nil {
		return written, err
	}
	current := currentDir(tls)
	if !d.holdsFiles(tls, current) {
		var next string
		if next, err = d.replaceFiles(tls, current); err == nil {
			current, written = next, true
		}
	}
	d.cleanUp(tls, current)
	return written, err
}

// openTLS opens secrets/tls, and reports whether it had to create or repair it.
func (d *Dir) openTLS(secrets *taskfs.Dir) (tls *taskfs.Dir, changed bool, err error) {
	if tls, err = secrets.Dir(dirName); err == nil {
		info := tls.Info()
		switch {
		case info.Owner.UID == d.Owner.UID && info.Perm&0o700 == 0o700:
			return tls, false, nil
		case info.Owner.UID == taskfs.Self().UID && info.Perm&dirPerms == dirPerms:
			// Nomad made it for a template. It serves, and is not ours to give away.
			return tls, false, nil
		case info.Owner.UID == d.Owner.UID && tls.SetAccess(d.Owner, dirPerms) == nil:
			return tls, true, nil
		}
		tls.Close()
	} else if !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, taskfs.ErrWrongType) {
		return nil, false, err
	}
	d.beforeStep()
	if err := secrets.Discard(dirName, d.Owner.UID); err != nil {
		return nil, false, err
	}
	d.beforeStep()
	tls, err = secrets.MakeDir(dirName, d.Owner, dirPerms)
	return tls, true, err
}

func (d *Dir) linkFiles(tls *taskfs.Dir) (changed bool, err error) {
	for _, file := range d.files {
		want := dataLink + "/" + file.name
		if target, _ := tls.Readlink(file.name); target == want {
			continue
		}
		d.beforeStep()
		if err := tls.Link(file.name, want); err != nil {
			return changed, err
		}
		changed = true
	}
	return changed, nil
}

// currentDir returns the name of the directory behind ..data, or "" if the
// link is not one of ours.
func currentDir(tls *taskfs.Dir) string {
	name, _ := tls.Readlink(dataLink)
	if !strings.HasPrefix(name, taskfs.ScratchPrefix) {
		return ""
	}
	return name
}

func (d *Dir) holdsFiles(tls *taskfs.Dir, name string) bool {
	dir, err := tls.Dir(name)
	if err != nil {
		return false
	}
	defer dir.Close()
	if info := dir.Info(); info.Owner != d.Owner || info.Perm != dirPerms {
		return false
	}
	for _, file := range d.files {
		data, info, err := dir.Read(file.name, int64(len(file.data))+1)
		if err != nil || info.Owner != d.Owner || info.Perm != file.perm || !bytes.Equal(data, file.data) {
			return false
		}
	}
	return true
}

// replaceFiles writes the files to a new directory and makes that current.
func (d *Dir) replaceFiles(tls *taskfs.Dir, current string) (string, error) {
	next := taskfs.ScratchName()
	err := d.writeFiles(tls, next)
	if isFull(err) {
		d.makeRoom(tls, current)
		next = taskfs.ScratchName()
		err = d.writeFiles(tls, next)
	}
	if err != nil {
		return "", err
	}
	d.beforeStep()
	if err := tls.Link(dataLink, next); err != nil {
		return "", err
	}
	d.retire(current)
	return next, nil
}

func (d *Dir) writeFiles(tls *taskfs.Dir, name string) error {
	d.beforeStep()
	dir, err := tls.MakeDir(name, d.Owner, dirPerms)
	if err != nil {
		return err
	}
	defer dir.Close()
	for _, file := range d.files {
		d.beforeStep()
		if err := dir.Create(file.name, file.data, d.Owner, file.perm); err != nil {
			return err
		}
	}
	return nil
}
