// Package workloadapi serves a task's bundle on a Unix socket in its secrets/, by the
// X.509 profile of the SPIFFE Workload API. The socket is served by the plugin, and
// clients connect again after that has restarted.
package workloadapi

import (
	"context"
	"fmt"
	"net"
	"sync"

	"google.golang.org/grpc"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// SocketName is the socket's name in secrets/.
const SocketName = "spiffe.sock"

// Task is whom a socket is for.
type Task struct {
	Name string
	// InSecrets calls use with the task's secrets/ and its user. It does not if the task is
	// to have no socket for now.
	InSecrets func(use func(secrets *taskfs.Dir, owner taskfs.Owner) error) error
	// IsTasks, if set, is asked about each caller that has that user.
	IsTasks func(ctx context.Context, pid int) bool
	// Link, if set, is kept in place beside the socket.
	Link *Link
}

// Socket is one task's. It is safe for concurrent use.
type Socket struct {
	task    Task
	service service
	budget  *budget
	ctx     context.Context
	cancel  context.CancelFunc

	mu sync.Mutex
	// server is nil until the first Publish.
	server   *grpc.Server
	listener *listener
	// made is the socket's file as we left it.
	made    taskfs.Info
	serving sync.WaitGroup
}

// New returns a socket that is made at its first Publish. The caller must close it.
func New(task Task) *Socket {
	s := &Socket{task: task, budget: newBudget(), service: service{changed: make(chan struct{})}}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	return s
}

// Subscriber returns the socket, as a subscriber to a bundle.
func (s *Socket) Subscriber() deliver.Subscriber {
	what := fmt.Sprintf("Workload API socket of task %q", s.task.Name)
	return deliver.Unreloaded(s.task.Name+"/workload-api", s.Publish, deliver.Events{
		Failing: "Cannot make the " + what, Mended: "The " + what + " is in place again",
		Repaired: "The " + what + " was changed, removed or mounted over; made it again",
	})
}

// Publish sends the bundle to every caller, and reports whether it had to make the socket.
func (s *Socket) Publish(bundle *identity.Bundle) (made bool, err error) {
	s.service.set(bundle)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		return false, nil
	}
	err = s.task.InSecrets(func(secrets *taskfs.Dir, owner taskfs.Owner) error {
		if found, err := secrets.Stat(SocketName); err == nil && s.listener != nil && !s.listener.failed.Load() && found == s.made {
			return nil
		}
		made = true
		return s.listen(secrets, owner)
	})
	if err == nil && s.task.Link != nil {
		err = s.task.Link.make()
	}
	if err != nil {
		return made, fmt.Errorf("serve the Workload API to task %q: %w", s.task.Name, err)
	}
	return made, nil
}

// listen leaves the connections of an earlier socket open.
func (s *Socket) listen(secrets *taskfs.Dir, owner taskfs.Owner) error {
	if blocker, err := secrets.Dir(SocketName); err == nil {
		blocker.Close()
		if err := secrets.Discard(SocketName, owner.UID); err != nil {
			return err
		}
	}
	var bound *net.UnixListener
	made, err := secrets.MakeSocket(SocketName, owner, 0o600, func(path string) (err error) {
		if bound, err = net.ListenUnix("unix", &net.UnixAddr{Name: path}); err == nil {
			bound.SetUnlinkOnClose(false)
		}
		return err
	})
	if err != nil {
		if bound != nil {
			_ = bound.Close() // nobody has connected
		}
		return err
	}
	if s.server == nil {
		s.server = s.service.newServer()
	} else {
		_ = s.listener.Close() // it may have failed already
	}
	l := &listener{UnixListener: bound, ctx: s.ctx, budget: s.budget, uid: uint32(owner.UID), isTasks: s.task.IsTasks}
	s.listener, s.made = l, made
	s.serving.Go(func() {
		_ = s.server.Serve(l) // the next Publish makes another
		l.failed.Store(true)
	})
	return nil
}

// Close ends every call. The file stays, since a newer plugin may have made it already.
func (s *Socket) Close() {
	s.cancel()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.server != nil {
		s.server.Stop()
	}
	s.serving.Wait()
}
