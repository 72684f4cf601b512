package testkit

import (
	"context"
	"fmt"
	"net"

	"golang.org/x/sys/unix"
)

// Cleaner is a Failer that can also clean up after a test.
type Cleaner interface {
	Failer
	Cleanup(func())
}

// RefusingAddress holds a loopback port until the test ends, without listening on it.
func RefusingAddress(t Cleaner) string {
	t.Helper()
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	Must(t, err)
	t.Cleanup(func() { _ = unix.Close(fd) })
	Must(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1))
	Must(t, unix.Bind(fd, &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	bound, err := unix.Getsockname(fd)
	Must(t, err)
	return fmt.Sprint("127.0.0.1:", bound.(*unix.SockaddrInet4).Port)
}

// Listen returns a listener on loopback, which ends with the test. If it is closed
// before that, its port refuses connections, and is not given to a parallel test.
func Listen(t Cleaner) net.Listener {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(context.Background(), "tcp", RefusingAddress(t))
	Must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}
