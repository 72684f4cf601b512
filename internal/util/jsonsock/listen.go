package jsonsock

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"net"
	"os"
	"strconv"
	"syscall"
	"time"
)

const acceptRetryDelay = 100 * time.Millisecond

// openDir returns a short path to dir, since a socket's path is limited to 107 bytes.
func openDir(dir string) (path string, release func(), err error) {
	f, err := os.OpenFile(dir, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return "", nil, err
	}
	return "/proc/self/fd/" + strconv.Itoa(int(f.Fd())) + "/", func() { _ = f.Close() }, nil
}

// Dial connects to the socket with this name in dir.
func Dial(dir, name string, limit int64) (*Conn, error) {
	path, release, err := openDir(dir)
	if err != nil {
		return nil, err
	}
	defer release()
	socket, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: path + name})
	if err != nil {
		return nil, err
	}
	return New(socket, limit), nil
}

// NobodyListens reports whether Dial failed because the socket is missing or stale.
func NobodyListens(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED)
}

// Listen binds a socket that only its owner can use, and renames it over whatever
// has the name. Close leaves the file, which may be a successor's by then.
func Listen(dir, name string) (*net.UnixListener, error) {
	path, release, err := openDir(dir)
	if err != nil {
		return nil, err
	}
	defer release()
	fresh := path + "." + name + "." + rand.Text()
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: fresh})
	if err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false)
	if err = os.Chmod(fresh, 0o600); err == nil {
		err = os.Rename(fresh, path+name)
	}
	if err != nil {
		return nil, errors.Join(err, os.Remove(fresh), listener.Close())
	}
	return listener, nil
}

// Accept calls serve for each connection until the listener is closed. serve must
// not block.
func Accept(listener *net.UnixListener, limit int64, serve func(*Conn)) {
	for {
		switch socket, err := listener.AcceptUnix(); {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			time.Sleep(acceptRetryDelay) // out of descriptors, for now
		default:
			serve(New(socket, limit))
		}
	}
}
