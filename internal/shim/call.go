package shim

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/jsonsock"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// exchange is a request that has been sent. Its context's end closes it.
type exchange struct {
	*jsonsock.Conn
	process *Process
	ctx     context.Context
	release func()
}

// command makes a request that the shim should answer within takes plus proc.Timeout.
func (p *Process) command(ctx context.Context, req protocol.Request, takes time.Duration) error {
	limited, cancel := context.WithDeadline(ctx, time.Now().Add(takes).Add(proc.Timeout))
	defer cancel()
	_, err := p.call(limited, req)
	if ctx.Err() == nil && errors.Is(err, context.DeadlineExceeded) {
		return p.timeoutError()
	}
	return err
}

var errNoAnswer = errors.New("the task's shim did not answer in time")

// timeoutError is the error for a shim that is alive and does not answer.
func (p *Process) timeoutError() error {
	if stat, err := proc.ReadStat(p.ref.PID); err == nil && stat.Stopped {
		return errfix.With(fmt.Errorf("%w, because it is stopped", errNoAnswer), fmt.Sprintf("run kill -CONT %d on the node, or restart the task", p.ref.PID))
	}
	return errfix.With(errNoAnswer, fmt.Sprintf("check the node for a hung mount, and see what process %d waits for", p.ref.PID))
}

func (p *Process) call(ctx context.Context, req protocol.Request) (protocol.Reply, error) {
	e, err := p.open(ctx, req)
	if err != nil {
		return protocol.Reply{}, err
	}
	defer e.close()
	return e.next()
}

func (p *Process) open(ctx context.Context, req protocol.Request, files ...*os.File) (*exchange, error) {
	c, token, err := p.connect(ctx)
	if err != nil {
		return nil, err
	}
	hangUp := func() {
		_ = c.CloseWrite() // tells the shim at once, though a child that we are forking holds a copy
		_ = c.Close()      // wakes whoever is blocked on it
	}
	stopCaller, stopDetach := context.AfterFunc(ctx, hangUp), context.AfterFunc(p.attached, hangUp)
	e := &exchange{Conn: c, process: p, ctx: ctx, release: func() {
		stopCaller()
		stopDetach()
		hangUp()
	}}
	req.Version, req.Token, req.Env = min(protocol.Version, max(p.ref.Protocol, 1)), token, p.changedEnv()
	if req.Operation == protocol.OpExec {
		// The command may take as long as it likes, but not its start.
		err = c.SetDeadline(time.Now().Add(proc.Timeout))
	}
	if err == nil {
		err = send(c, req, files...)
	}
	if err != nil {
		e.close()
		return nil, e.explain(err)
	}
	return e, nil
}

// connect reaches the shim, and has it put its files back if they are gone, as
// when a service manager empties state_dir.
func (p *Process) connect(ctx context.Context) (c *jsonsock.Conn, token string, err error) {
	var askedAt time.Time
	reached := wait.Poll(proc.Timeout, func() bool {
		if err = p.whyUnusable(ctx); err != nil {
			return true
		}
		if c, token, err = p.dir.Dial(); err == nil {
			return true
		}
		if p.ref.Dead() {
			err = ErrNotRunning
			return true
		}
		if jsonsock.NobodyListens(err) && time.Since(askedAt) > time.Second {
			askedAt = time.Now()
			proc.Signal(p.ref.PID, p.ref.StartTime, protocol.SignalRepublish)
		}
		return false
	})
	if !reached {
		err = fmt.Errorf("reach the task's shim in %s: %w", p.dir, err)
	}
	return c, token, err
}

// whyUnusable returns the reason, if there is one, that no request can succeed.
func (p *Process) whyUnusable(ctx context.Context) error {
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

func (e *exchange) next() (protocol.Reply, error) {
	var r protocol.Reply
	if err := e.Receive(&r); err != nil {
		return protocol.Reply{}, e.explain(err)
	}
	return r, r.Err()
}

func (e *exchange) explain(err error) error {
	if obstacle := e.process.whyUnusable(e.ctx); obstacle != nil {
		return obstacle
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return e.process.timeoutError()
	}
	// An exiting shim closes its sockets a moment before it is dead.
	hungUp := errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE)
	if hungUp && wait.Poll(proc.Timeout, func() bool { return e.process.hasEnded() || e.process.ref.Dead() }) {
		return ErrNotRunning
	}
	return fmt.Errorf("talk to the task's shim: %w", err)
}

func (e *exchange) close() {
	e.release()
	jsonsock.CloseFiles(e.TakeFiles()...)
}

// send refuses what the shim would not read to its end.
func send(c *jsonsock.Conn, message any, files ...*os.File) error {
	line, err := json.Marshal(message)
	if err == nil && len(line) >= protocol.MaxMessage {
		err = errfix.JobErrorf("the command and its environment exceed %d MiB", protocol.MaxMessage>>20)
	}
	if err != nil {
		return err
	}
	return c.Send(json.RawMessage(line), files...)
}
