package volume

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/account"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// Mapping says as whom to show a volume's owner.
type Mapping struct {
	User account.User
	// MayRunAs lists the users that the job could name. Only such an account's files
	// may become the task's.
	MayRunAs []string
}

// owner is a user and a group on disk.
type owner struct{ uid, gid uint32 }

func (v *Volume) mapOwner(m Mapping) error {
	onDisk, whyNot, err := v.chooseOwner(m.MayRunAs)
	if err != nil {
		return fmt.Errorf("find the owner of the volume for %s: %w", v.Destination, err)
	}
	if whyNot == "" {
		namespace, err := userNamespace(onDisk, owner{m.User.UID, m.User.GID})
		if err != nil {
			return errfix.With(fmt.Errorf("map the owner of the volume for %s: make a user namespace: %w", v.Destination, err),
				"allow root to make one (see user.max_user_namespaces), or set the task's user")
		}
		defer namespace.Close()
		attr := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_IDMAP, Userns_fd: uint64(namespace.Fd())}
		switch err := unix.MountSetattr(v.Tree.FD, "", unix.AT_EMPTY_PATH, &attr); {
		case err == nil:
			return nil
		case !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.EPERM):
			return fmt.Errorf("map the owner of the volume for %s: %w", v.Destination, err)
		case !v.ReadOnly:
			return v.Errorf("its file system cannot map owners, so the next allocation's dynamic user would lose what this one writes; " +
				"set the task's user to one that owns the volume, or set read_only")
		}
		whyNot = "its file system cannot map owners. To read private files, set the task's user"
	}
	v.Notice = fmt.Sprintf("The volume at %s keeps its owners, since %s", v.Destination, whyNot)
	return nil
}

// chooseOwner returns whose files to show as the task's, or else why nobody's, with the fix.
func (v *Volume) chooseOwner(mayRunAs []string) (_ owner, whyNot string, _ error) {
	empty := v.source.Stat.Uid == 0 && v.isEmpty()
	// Another task may have claimed the volume and written to it, since we opened it.
	if err := unix.Fstat(v.source.FD, &v.source.Stat); err != nil {
		return owner{}, "", err
	}
	top := owner{v.source.Stat.Uid, v.source.Stat.Gid}
	switch {
	case top == owner{account.VolumeOwner, account.VolumeOwner}:
		return top, "", checkReserved()
	case top.uid == 0 && empty:
		v.Unclaimed = !v.ReadOnly
		return owner{account.VolumeOwner, account.VolumeOwner}, "", checkReserved()
	case top.uid == 0:
		return owner{}, fmt.Sprintf("it is root's and is not empty. To make it the task's own, run chown -R %d:%[1]d %s", account.VolumeOwner, v.source.Path), nil
	}
	user, err := account.UserByID(top.uid)
	switch {
	case errors.Is(err, account.ErrNotFound):
	case err != nil:
		return owner{}, "", err
	case !slices.Contains(mayRunAs, user.Name) && !slices.Contains(mayRunAs, strconv.Itoa(int(user.UID))):
		return owner{}, fmt.Sprintf("this job may not run as its owner, %q. To make it the task's own, add that user to the job's allow rule", user.Name), nil
	}
	// A file can be setgid, so a group of the host's is lent only if it is the owner's own.
	lend := top.gid != 0 && slices.Contains(user.Groups, top.gid)
	if top.gid != 0 && !lend {
		exists, err := account.GroupExists(top.gid)
		if err != nil {
			return owner{}, "", err
		}
		lend = !exists
	}
	if !lend {
		return owner{top.uid, account.VolumeOwner}, "", checkReserved()
	}
	return top, "", nil
}

func checkReserved() error {
	taken, err := account.Taken(account.VolumeOwner)
	if taken {
		return errfix.With(fmt.Errorf("an account or a group on this node has the ID %d, which the driver reserves for volumes", account.VolumeOwner),
			"give the volume to an unused ID, or set the task's user")
	}
	return err
}

// isEmpty reads two names at most. A new ext4 file system has lost+found.
func (v *Volume) isEmpty() bool {
	if !v.source.IsDir() {
		return false
	}
	dir, err := os.Open(v.source.ProcPath())
	if err != nil {
		return false
	}
	defer dir.Close()
	names, err := dir.Readdirnames(2)
	return errors.Is(err, io.EOF) || slices.Equal(names, []string{"lost+found"})
}

// Claim gives an empty volume of root's to the reserved owner, and leaves any other
// alone. It is the only change that we make to a volume, so call it when nothing
// else can refuse the start.
func (v *Volume) Claim() error {
	if !v.Unclaimed {
		return nil
	}
	if err := unix.Fchownat(v.source.FD, "", int(account.VolumeOwner), int(account.VolumeOwner), unix.AT_EMPTY_PATH); err != nil {
		return fmt.Errorf("give the volume for %s an owner: %w", v.Destination, err)
	}
	v.Unclaimed = false
	return nil
}
