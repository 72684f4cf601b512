package shim

import (
	"errors"
	"net"
	"os"
	"syscall"
)

// Ended reports whether the process that ran from dir is proved to have ended.
// It goes by the shim's socket and not by its PID, so that the answer is also
// right for a command in another PID namespace.
func Ended(dir string) bool {
	if _, err := os.Lstat(directory(dir).path(exitFile)); err == nil {
		return true
	}
	err := directory(dir).withSocket(func(address *net.UnixAddr) error {
		conn, err := net.DialUnix("unix", nil, address)
		if err != nil {
			return err
		}
		return conn.Close()
	})
	return errors.Is(err, syscall.ECONNREFUSED)
}
