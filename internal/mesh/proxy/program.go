package proxy

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/forward"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// program is a way to the task's own program.
type program struct {
	at address.Address
	// patience is how long to keep trying while it is not listening. It is 0 for exposed
	// paths, since a health check wants to know.
	patience time.Duration
}

// behind has patience, since the proxy is up before the program and stays up while it restarts.
func behind(inbound *mesh.Inbound) program {
	return program{inbound.To, cmp.Or(inbound.ConnectTimeout, defaultConnectTimeout)}
}

func (s *server) awaitProgram(ctx context.Context, p program) (*socket, error) {
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(p.patience, defaultConnectTimeout))
	defer cancel()
	var absence error
	for failures := 1; ; failures++ {
		conn, err := s.dialProgram(ctx, p.at)
		if err == nil {
			return s.newSocket(conn), nil
		}
		if !errors.Is(err, unix.ECONNREFUSED) && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.EAGAIN) {
			if neterr.TimedOut(err) {
				err = cmp.Or(absence, err) // that the last try was cut short says less
			}
			return nil, err
		}
		if absence = err; p.patience == 0 || !wait.Sleep(ctx, wait.Backoff(failures, 10*time.Millisecond, 200*time.Millisecond)) {
			return nil, err
		}
	}
}

func (s *server) dialProgram(ctx context.Context, to address.Address) (net.Conn, error) {
	var dialer net.Dialer
	if !to.IsSocket() {
		return dialer.DialContext(ctx, "tcp", to.String())
	}
	var fds taskfs.PathFDs
	defer fds.Close()
	socket, err := s.dirs.Open(to, &fds)
	if err != nil {
		return nil, err
	}
	return dialer.DialContext(ctx, "unix", socket.ProcPath())
}

// programs holds the HTTP connections to the program.
type programs struct {
	mu    sync.Mutex
	pools map[program]*forward.Pool
}

func (s *server) poolFor(p program, c *counters) *forward.Pool {
	s.programs.mu.Lock()
	defer s.programs.mu.Unlock()
	if s.programs.pools == nil {
		s.programs.pools = map[program]*forward.Pool{}
	}
	if s.programs.pools[p] == nil {
		name := "the program at " + p.at.String()
		s.programs.pools[p] = &forward.Pool{Client: s.httpClient(), Name: name, Dial: func(ctx context.Context, _ bool) (forward.Conn, error) {
			k, err := s.awaitProgram(ctx, p)
			if err != nil {
				return nil, err
			}
			return s.newHTTPConn(k, "the connection to "+name, c, nil), nil
		}}
	}
	return s.programs.pools[p]
}

// keep closes the pools that no listener leads to any more.
func (p *programs) keep(l mesh.Listeners) {
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.DeleteFunc(p.pools, func(key program, pool *forward.Pool) bool {
		used := l.Inbound != nil && key == behind(l.Inbound) || slices.ContainsFunc(l.Exposed, func(e mesh.Expose) bool { return key == program{at: e.To} })
		if !used {
			pool.Close()
		}
		return !used
	})
}
