// Package kernelfile reads the small text files of /proc and the cgroups. Nomad
// asks for every task's statistics each second, and os.ReadFile would spend more
// system calls on registering such a file with the poller than on reading it.
package kernelfile

import (
	"errors"
	"io/fs"
	"strings"

	"golang.org/x/sys/unix"
)

// Read returns a file's whole text.
func Read(path string) (string, error) {
	fd, err := open(path)
	if err != nil {
		return "", err
	}
	defer unix.Close(fd)
	var text strings.Builder
	var chunk [2048]byte
	for {
		switch n, err := uninterrupted(func() (int, error) { return unix.Read(fd, chunk[:]) }); {
		case err != nil:
			return "", &fs.PathError{Op: "read", Path: path, Err: err}
		case n == 0:
			return text.String(), nil
		default:
			text.Write(chunk[:n])
		}
	}
}

func open(path string) (int, error) {
	fd, err := uninterrupted(func() (int, error) { return unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0) })
	if err != nil {
		return 0, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return fd, nil
}

func uninterrupted(call func() (int, error)) (int, error) {
	for {
		if n, err := call(); !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}
