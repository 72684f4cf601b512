package sibling

import (
	"errors"
	"io/fs"
	"slices"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// Nomad's own names, mode and size.
const (
	sharedDir      = "alloc"
	secretsDir     = "secrets"
	mountMarker    = ".nomad-mount"
	taskDirPerms   = 0o777
	secretsSizeMiB = 1
)

// taskDir is a task's directory.
type taskDir struct {
	allocDir, task string
	// idle is set where the task is known to have no process.
	idle bool
}

// prepare leaves secrets/ mounted and marked. The marker is checked apart from
// the mount, since a crash can fall between the two.
func (d taskDir) prepare() error {
	secrets, err := d.openSecrets()
	if err != nil {
		return err
	}
	defer secrets.Close()
	return mark(secrets)
}

func mark(secrets *taskfs.Dir) error {
	if err := secrets.Create(mountMarker, nil, taskfs.Self(), 0o644); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

// openSecrets returns the root of a tmpfs, so that no key reaches the disk. It
// mounts one if there is none: for a new task, and after a reboot.
func (d taskDir) openSecrets() (*taskfs.Dir, error) {
	root, err := taskfs.OpenDir(d.allocDir)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	task, err := root.OpenOrMake(d.task, taskDirPerms)
	if err != nil {
		return nil, err
	}
	defer task.Close()
	beneath, err := task.OpenOrMake(secretsDir, taskDirPerms)
	if err != nil || beneath.IsTmpfsOn(task) {
		return beneath, err
	}
	defer beneath.Close()

	rebooted, size := d.builtByNomad(), secretsSizeMiB
	if rebooted {
		size = remountSizeMiB
	}
	if err := beneath.MountTmpfs(size); err != nil {
		return nil, err
	}
	secrets, err := task.Dir(secretsDir)
	if err != nil {
		return nil, errors.Join(err, unmountAll(task))
	}
	if !secrets.IsTmpfsOn(task) {
		err = errors.Join(errors.New("secrets/ was renamed while it was being mounted"), unmountAll(task))
	} else if err = mark(secrets); err == nil && rebooted {
		err = d.restore(task, beneath, secrets)
	}
	if err != nil {
		secrets.Close()
		return nil, err
	}
	return secrets, nil
}

// unmountAll finds a mount of ours again under whatever name a task gave it.
func unmountAll(task *taskfs.Dir) error {
	names, err := task.Names()
	for _, name := range names {
		dir, openErr := task.Dir(name)
		if openErr != nil {
			continue
		}
		if entries, _ := dir.Names(); len(entries) == 0 && dir.IsTmpfsOn(task) {
			err = errors.Join(err, task.Unmount(name))
		}
		dir.Close()
	}
	return err
}

func (d taskDir) resize(sizeMiB int) error {
	secrets, err := d.openSecrets()
	if err != nil {
		return err
	}
	defer secrets.Close()
	return secrets.ResizeTmpfs(sizeMiB)
}

// builtByNomad reports whether the directory holds more than we put there.
// Nomad adds local/ and tmp/ when the task is about to start.
func (d taskDir) builtByNomad() bool {
	task, err := taskfs.OpenDir(d.allocDir, d.task)
	if err != nil {
		return false
	}
	defer task.Close()
	names, err := task.Names()
	return err != nil || slices.ContainsFunc(names, func(name string) bool { return name != secretsDir })
}

// remove undoes prepare.
func (d taskDir) remove() error {
	root, err := taskfs.OpenDir(d.allocDir)
	if err != nil {
		return err
	}
	defer root.Close()
	task, err := root.Dir(d.task)
	if err != nil {
		return err
	}
	defer task.Close()
	if err := task.Unmount(secretsDir); err != nil {
		return err
	}
	return root.Discard(d.task, task.Info().Owner.UID)
}
