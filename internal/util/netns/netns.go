// Package netns connects from another network namespace.
package netns

import (
	"context"
	"fmt"
	"net"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// Dial connects from the namespace at path, or from ours if that is empty. The address
// must be an IP address, since a name would be looked up on another thread.
func Dial(ctx context.Context, path, network, address string) (conn net.Conn, err error) {
	var dialer net.Dialer
	if path == "" {
		return dialer.DialContext(ctx, network, address)
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		err = within(path, func() (err error) {
			conn, err = dialer.DialContext(ctx, network, address)
			return err
		})
	}()
	<-done
	return conn, err
}

// within needs a goroutine of its own. If the thread cannot go back, it ends with that.
func within(path string, work func() error) error {
	runtime.LockOSThread()
	own, err := os.Open("/proc/thread-self/ns/net")
	if err == nil {
		defer own.Close()
		err = Join(path)
	}
	if err != nil {
		runtime.UnlockOSThread()
		return err
	}
	err = work()
	if unix.Setns(int(own.Fd()), unix.CLONE_NEWNET) == nil {
		runtime.UnlockOSThread()
	}
	return err
}

// Join moves the calling thread to the namespace at path.
func Join(path string) error {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err == nil {
		defer func() { _ = unix.Close(fd) }()
		err = unix.Setns(fd, unix.CLONE_NEWNET)
	}
	if err != nil {
		return fmt.Errorf("join network namespace %s: %w", path, err)
	}
	return nil
}
