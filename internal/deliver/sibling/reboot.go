package sibling

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

const (
	// remountSizeMiB is generous, because Nomad does not tell a driver what
	// resources.secrets asked for. A tmpfs takes only the memory that it holds.
	remountSizeMiB = 64

	// Nomad's Task API listens on taskAPISocket, in secrets/.
	taskAPISocket = "api.sock"
	movedSocket   = ".leaf-api.sock"
)

// Remount puts the secrets/ of a task, and of the siblings that it delivers to,
// back in memory. After a reboot, Nomad before 2.0.5 leaves them on disk. It does
// nothing to one that is mounted, or under a client that is not root.
func Remount(allocDir, task string, deliveries []config.Deliver) error {
	if os.Geteuid() != 0 {
		return nil
	}
	dirs := []taskDir{{allocDir: allocDir, task: task, idle: true}}
	for _, deliver := range deliveries {
		if supplier, _ := supplierOf(allocDir, deliver.Task); supplier == task {
			dirs = append(dirs, taskDir{allocDir: allocDir, task: deliver.Task})
		}
	}
	var errs []error
	for _, d := range dirs {
		if !d.builtByNomad() {
			continue
		}
		secrets, err := d.openSecrets()
		if err != nil {
			errs = append(errs, fmt.Errorf("mount secrets/ of task %q in memory again: %w", d.task, err))
			continue
		}
		secrets.Close()
	}
	return errors.Join(errs...)
}

// restore makes a new mount on a task's secrets/ as Nomad's own was: with the
// owner and mode of the task's directory, and with what Nomad has written to the
// disk beneath since the reboot.
func (d taskDir) restore(task, beneath, mount *taskfs.Dir) error {
	skipped, err := beneath.CopyTo(mount, remountSizeMiB<<20)
	if err != nil {
		return err
	}
	// A socket cannot be copied or leave its file system.
	if beneath.MoveSocket(taskAPISocket, task, movedSocket) == nil {
		err = mount.Link(taskAPISocket, "../"+movedSocket)
	}
	// A running container still sees the directory beneath, and needs its files.
	if d.idle {
		names, _ := beneath.Names()
		for _, name := range names {
			if info, statErr := beneath.Stat(name); statErr == nil && !slices.Contains(skipped, name) {
				err = errors.Join(err, beneath.Discard(name, info.Owner.UID))
			}
		}
	}
	return errors.Join(err, mount.SetAccess(task.Info().Owner, task.Info().Perm&os.ModePerm))
}
