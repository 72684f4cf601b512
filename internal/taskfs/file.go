package taskfs

import (
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// ErrHardLink means that a file which should have one name has more.
var ErrHardLink = errors.New("it is a hard link to another file")

// Create writes a new file. The name must be free. A file that could not be
// finished is left for the caller to discard.
func (d *Dir) Create(name string, data []byte, owner Owner, perm fs.FileMode) error {
	var fd int
	err := d.at("create", name, func() (err error) {
		fd, err = unix.Openat(d.held.FD, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), d.join(name))
	_, err = file.Write(data)
	if err == nil {
		err = file.Chown(owner.UID, owner.GID)
	}
	if err == nil {
		err = file.Chmod(perm)
	}
	return errors.Join(err, file.Close())
}

// Read returns up to limit bytes of a regular file that has no other name.
func (d *Dir) Read(name string, limit int64) ([]byte, Info, error) {
	fd, info, err := d.open(name, unix.S_IFREG, unix.O_RDONLY)
	if err != nil {
		return nil, Info{}, err
	}
	file := os.NewFile(uintptr(fd), d.join(name))
	defer func() { _ = file.Close() }()
	data := make([]byte, min(info.Size, limit))
	if _, err := io.ReadFull(file, data); err != nil {
		return nil, Info{}, d.fail("read", name, err)
	}
	return data, info, nil
}

// open examines an entry before opening it, since merely opening a device or a
// pipe has effects. The descriptor is non-blocking, which also defeats leases.
func (d *Dir) open(name string, fileType uint32, flags int) (fd int, info Info, err error) {
	held, err := d.held.entry(name, 0)
	if err != nil {
		return 0, Info{}, err
	}
	defer held.close()
	switch {
	case held.Stat.Mode&unix.S_IFMT != fileType:
		err = ErrWrongType
	case held.Stat.Nlink > 1:
		err = ErrHardLink
	default:
		fd, err = unix.Open(held.ProcPath(), flags|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	}
	if err != nil {
		return 0, Info{}, d.fail("open", name, err)
	}
	return fd, infoOf(&held.Stat), nil
}

// Readlink returns the text of a symbolic link.
func (d *Dir) Readlink(name string) (string, error) {
	var target string
	err := d.at("read link", name, func() error {
		var text [unix.NAME_MAX + 1]byte
		n, err := unix.Readlinkat(d.held.FD, name, text[:])
		if err == nil {
			target = string(text[:n])
		}
		return err
	})
	return target, err
}

// Link makes name a symbolic link to target, in one step whatever had the name.
// A directory that had it, or a crash, leaves an entry with a ScratchName.
func (d *Dir) Link(name, target string) error {
	return d.at("link", name, func() error {
		err := unix.Symlinkat(target, d.held.FD, name)
		if !errors.Is(err, unix.EEXIST) {
			return err
		}
		scratch := ScratchName()
		if err := unix.Symlinkat(target, d.held.FD, scratch); err != nil {
			return err
		}
		err = unix.Renameat(d.held.FD, scratch, d.held.FD, name)
		if errors.Is(err, unix.EISDIR) {
			err = unix.Renameat2(d.held.FD, scratch, d.held.FD, name, unix.RENAME_EXCHANGE)
		} else if err != nil {
			_ = unix.Unlinkat(d.held.FD, scratch, 0)
		}
		return err
	})
}

// ScratchPrefix starts every name that ScratchName returns.
const ScratchPrefix = "..leaf-"

// ScratchName returns a name that no task can guess and take first.
func ScratchName() string { return ScratchPrefix + rand.Text()[:13] }
