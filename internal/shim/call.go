package shim

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/pace"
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
	ctx, cancel := context.WithDeadline(ctx, time.Now().Add(takes).Add(patience))
	defer cancel()
	_, err := p.call(ctx, req)
	return err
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
	hangUp := func() { _ = c.Close() } // wakes whoever is blocked on it
	stopCaller, stopDetach := context.AfterFunc(ctx, hangUp), context.AfterFunc(p.attached, hangUp)
	e := &exchange{conn: c, process: p, ctx: ctx, release: func() {
		stopCaller()
		stopDetach()
		hangUp()
	}}
	req.Version, req.Token = protocolVersion, token
	if err := c.send(req, files...); err != nil {
		e.close()
		return nil, e.explain(err)
	}
	return e, nil
}

// connect reaches the shim, and has it put its files back if they are gone, as
// when a service manager empties state_dir.
func (p *Process) connect(ctx context.Context) (c *conn, token string, err error) {
	var askedAt time.Time
	reached := pace.Poll(patience, func() bool {
		if err = p.obstacle(ctx); err != nil {
			return true
		}
		if c, token, err = p.dir.dial(); err == nil {
			return true
		}
		if !p.ref.alive() {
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
	// A shim hangs up on a valid request only by exiting.
	if errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE) {
		return ErrNotRunning
	}
	return fmt.Errorf("talk to the task's shim: %w", err)
}

func (e *exchange) close() {
	e.release()
	closeAll(e.takeFiles()...)
}
