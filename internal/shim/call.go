package shim

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// exchange is a request that has been sent. Its context's end closes it.
type exchange struct {
	*conn
	process *Process
	ctx     context.Context
	release func()
}

// command makes a request that the shim should answer within the given time, and then some.
func (p *Process) command(ctx context.Context, req request, takes time.Duration) error {
	limited, cancel := context.WithDeadline(ctx, time.Now().Add(takes).Add(patience))
	defer cancel()
	_, err := p.call(limited, req)
	if ctx.Err() == nil && errors.Is(err, context.DeadlineExceeded) {
		return p.silence()
	}
	return err
}

var errSilent = errors.New("the task's shim did not answer in time")

// silence is the error for a shim that is alive and does not answer.
func (p *Process) silence() error {
	if stat, err := readStat(p.ref.PID); err == nil && stat.stopped {
		return errfix.With(fmt.Errorf("%w, because it is stopped", errSilent), fmt.Sprintf("run kill -CONT %d on the node, or restart the task", p.ref.PID))
	}
	return errfix.With(errSilent, fmt.Sprintf("check the node for a hung mount, and see what process %d waits for", p.ref.PID))
}

func (p *Process) call(ctx context.Context, req request) (reply, error) {
	e, err := p.open(ctx, req)
	if err != nil {
		return reply{}, err
	}
	defer e.close()
	return e.next()
}

func (p *Process) open(ctx context.Context, req request, files ...*os.File) (*exchange, error) {
	c, token, err := p.connect(ctx)
	if err != nil {
		return nil, err
	}
	hangUp := func() {
		_ = c.CloseWrite() // tells the shim at once, though a child that we are forking holds a copy
		_ = c.Close()      // wakes whoever is blocked on it
	}
	stopCaller, stopDetach := context.AfterFunc(ctx, hangUp), context.AfterFunc(p.attached, hangUp)
	e := &exchange{conn: c, process: p, ctx: ctx, release: func() {
		stopCaller()
		stopDetach()
		hangUp()
	}}
	req.Version, req.Token, req.Env = protocolVersion, token, p.changedEnv()
	if req.Operation == opExec {
		// The command may take as long as it likes, but not its start.
		err = c.SetDeadline(time.Now().Add(patience))
	}
	if err == nil {
		err = c.send(req, files...)
	}
	if err != nil {
		e.close()
		return nil, e.explain(err)
	}
	return e, nil
}

// connect reaches the shim, and has it put its files back if they are gone, as
// when a service manager empties state_dir.
func (p *Process) connect(ctx context.Context) (c *conn, token string, err error) {
	var askedAt time.Time
	reached := wait.Poll(patience, func() bool {
		if err = p.obstacle(ctx); err != nil {
			return true
		}
		if c, token, err = p.dir.dial(); err == nil {
			return true
		}
		if p.ref.dead() {
			err = ErrNotRunning
			return true
		}
		if (errors.Is(err, os.ErrNotExist) || errors.Is(err, unix.ECONNREFUSED)) && time.Since(askedAt) > time.Second {
			askedAt = time.Now()
			signalExactly(p.ref.PID, p.ref.StartTime, signalRepublish)
		}
		return false
	})
	if !reached {
		err = fmt.Errorf("reach the task's shim in %s: %w", p.dir, err)
	}
	return c, token, err
}

// obstacle returns the reason, if there is one, that no request can succeed.
func (p *Process) obstacle(ctx context.Context) error {
	switch {
	case ctx.Err() != nil && p.attached.Err() == nil:
		return ctx.Err()
	case p.hasEnded():
		return ErrNotRunning
	case p.attached.Err() != nil:
		return ErrDetached
	default:
		return nil
	}
}

func (e *exchange) next() (reply, error) {
	var r reply
	if err := e.receive(&r); err != nil {
		return reply{}, e.explain(err)
	}
	return r, r.err()
}

func (e *exchange) explain(err error) error {
	if obstacle := e.process.obstacle(e.ctx); obstacle != nil {
		return obstacle
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return e.process.silence()
	}
	// An exiting shim closes its sockets a moment before it is dead.
	hungUp := errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE)
	if hungUp && wait.Poll(patience, func() bool { return e.process.hasEnded() || e.process.ref.dead() }) {
		return ErrNotRunning
	}
	return fmt.Errorf("talk to the task's shim: %w", err)
}

func (e *exchange) close() {
	e.release()
	closeAll(e.takeFiles()...)
}
