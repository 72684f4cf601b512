package supervisor

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// listeners are the proxy's sockets. The shim holds them, so that callers wait in the
// kernel's queue while a proxy is replaced.
type listeners struct {
	sandbox    *sandbox.Proxy
	allocation address.Allocation
	owner      taskfs.Owner
	open       map[protocol.Listener]*listener
}

type listener struct {
	*os.File

	// sent means that the running proxy has a copy.
	sent bool
}

// set closes what is not wanted, and opens as much of the rest as it can.
func (l *listeners) set(wanted []protocol.Listener) (err error) {
	for key, socket := range l.open {
		if !slices.Contains(wanted, key) {
			// This ends the proxy's copy too, so the port is free at once.
			_ = unix.Shutdown(int(socket.Fd()), unix.SHUT_RDWR)
			_ = socket.Close() // it holds no data
			delete(l.open, key)
		}
	}
	for _, key := range wanted {
		if l.open[key] != nil {
			continue
		}
		if socket, listenErr := l.listen(key); listenErr == nil {
			l.open[key] = &listener{File: socket}
		} else if err == nil {
			err = listenErr
		}
	}
	return err
}

func (l *listeners) listen(key protocol.Listener) (socket *os.File, err error) {
	if key.Address.IsSocket() {
		socket, err = l.allocation.ListenUnix(key.Address, l.owner, key.Mode)
	} else {
		l.sandbox.InNetwork(func() { socket, err = address.ListenTCP(key.Address) })
	}
	if err == nil {
		return socket, nil
	}
	err = fmt.Errorf("the proxy cannot listen on %s: %w", key.Address, err)
	if errors.Is(err, unix.EADDRINUSE) {
		err = errfix.With(err, "use a port from the group's network block, or bridge mode")
	}
	return nil, err
}

// release leaves the sockets to the proxy, which still takes what is in their queues.
func (l *listeners) release() {
	for _, socket := range l.open {
		_ = socket.Close() // it holds no data
	}
	clear(l.open)
}
