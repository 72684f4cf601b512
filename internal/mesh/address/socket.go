package address

import (
	"errors"
	"io/fs"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// backlog is cut down by the kernel to net.core.somaxconn.
const backlog = 1 << 16

// ListenTCP listens in the calling thread's network namespace.
func ListenTCP(a Address) (*os.File, error) {
	port := int(a.Port)
	if a.IP.Is4() {
		return listen(unix.AF_INET, &unix.SockaddrInet4{Port: port, Addr: a.IP.As4()})
	}
	f, err := listen(unix.AF_INET6, &unix.SockaddrInet6{Port: port, Addr: a.IP.As16()})
	if errors.Is(err, unix.EAFNOSUPPORT) && !a.IP.IsValid() {
		return listen(unix.AF_INET, &unix.SockaddrInet4{Port: port})
	}
	return f, err
}

func listen(family int, at unix.Sockaddr) (*os.File, error) {
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
	if err == nil && family == unix.AF_INET6 {
		err = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0)
	}
	if err == nil {
		err = unix.Bind(fd, at)
	}
	if err == nil {
		err = unix.Listen(fd, backlog)
	}
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), "listener"), nil
}

// ListenUnix makes a located socket, in place of any file that has its name.
func (in Allocation) ListenUnix(a Address, owner taskfs.Owner, perm fs.FileMode) (listener *os.File, err error) {
	names := strings.Split(path.Dir(a.Socket), "/")
	if names[0] != "alloc" {
		names = append([]string{in.Task}, names...)
	}
	dir, err := taskfs.OpenDir(in.Dir, names...)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	_, err = dir.MakeSocket(path.Base(a.Socket), owner, perm, func(path string) (err error) {
		listener, err = listen(unix.AF_UNIX, &unix.SockaddrUnix{Name: path})
		return err
	})
	if err != nil {
		_ = listener.Close() // a nil file only returns an error
		return nil, err
	}
	return listener, nil
}

// Dirs holds the two directories from which a located socket's path starts. With
// them, a process needs no right to the directories above.
type Dirs struct{ Task, Shared taskfs.PathFD }

// Open finds a socket, and follows no link. Connect to the result's ProcPath.
func (d Dirs) Open(a Address, fds *taskfs.PathFDs) (taskfs.PathFD, error) {
	if relative, shared := strings.CutPrefix(a.Socket, "alloc/"); shared {
		return fds.OpenBeneath(d.Shared, relative)
	}
	return fds.OpenBeneath(d.Task, a.Socket)
}
