package shim

import (
	"context"
	"errors"
	"io"
	"math"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/jsonsock"
)

// Exec runs a command with the task's user, environment, directory, cgroups,
// namespaces and sandbox. The end of ctx kills it. Its input and output pass
// between us and the command directly, so they cost the shim nothing.
func (p *Process) Exec(ctx context.Context, s Session) (Exit, error) {
	start := p.execOnPipes
	if s.TTY {
		start = p.execOnTerminal
	}
	e, ends, err := start(ctx, s)
	if err != nil {
		return Exit{}, err
	}
	defer e.close()
	defer jsonsock.CloseFiles(ends...)

	go feed(ends[0], s)
	outputs := ends[1:]
	var copying sync.WaitGroup
	finished := make(chan struct{})
	if s.TTY {
		outputs = ends
		copying.Go(func() { followSize(ends[0], s.Resize, finished) })
	}
	for i, output := range outputs {
		copying.Go(func() { drain(output, []io.Writer{s.Stdout, s.Stderr}[i]) })
	}
	r, err := e.next()
	close(finished)
	for _, output := range outputs {
		_ = output.SetReadDeadline(time.Now()) // tells drain that the command has ended
	}
	copying.Wait()
	if err != nil {
		return Exit{}, err
	}
	if r.Exit == nil {
		return Exit{}, errors.New("the task's shim gave no result for the command")
	}
	return *r.Exit, nil
}

// execOnPipes returns our ends of the command's input, output and error.
func (p *Process) execOnPipes(ctx context.Context, s Session) (e *exchange, ours []*os.File, err error) {
	var theirs []*os.File
	defer func() { jsonsock.CloseFiles(theirs...) }()
	for i := range 3 {
		near, far, err := os.Pipe()
		if err != nil {
			jsonsock.CloseFiles(ours...)
			return nil, nil, err
		}
		if i == 0 {
			near, far = far, near
		}
		ours, theirs = append(ours, near), append(theirs, far)
	}
	if e, err = p.begin(ctx, protocol.Request{Operation: protocol.OpExec, Command: s.Command}, theirs...); err != nil {
		jsonsock.CloseFiles(ours...)
		return nil, nil, err
	}
	return e, ours, nil
}

// execOnTerminal returns the master end of the command's terminal.
func (p *Process) execOnTerminal(ctx context.Context, s Session) (*exchange, []*os.File, error) {
	req := protocol.Request{Operation: protocol.OpExec, Command: s.Command, TTY: true}
	select {
	case size := <-s.Resize:
		req.Height, req.Width = size.Height, size.Width
	default:
	}
	e, err := p.begin(ctx, req)
	if err != nil {
		return nil, nil, err
	}
	master := e.TakeFiles()
	if len(master) != 1 {
		e.close()
		jsonsock.CloseFiles(master...)
		return nil, nil, errors.New("the task's shim sent no terminal")
	}
	return e, master, nil
}

// begin sends an exec request and waits until the command has started.
func (p *Process) begin(ctx context.Context, req protocol.Request, files ...*os.File) (e *exchange, err error) {
	err = p.untilRunning(ctx, func() (err error) {
		if e, err = p.open(ctx, req, files...); err != nil {
			return err
		}
		if _, err = e.next(); err == nil {
			err = e.SetDeadline(time.Time{})
		}
		if err != nil {
			e.close()
		}
		return err
	})
	return e, err
}

// feed copies a session's input. Errors only mean that one side has finished.
func feed(input *os.File, s Session) {
	if s.Stdin != nil {
		_, _ = io.Copy(input, s.Stdin)
	}
	if !s.TTY {
		_ = input.Close()
		return
	}
	// A terminal has no end of input but Ctrl-D. After an unfinished line, the
	// first one only hands that line over.
	_, _ = input.WriteString("\x04\x04")
}

// drain copies a command's output. Once the read deadline says that the command
// has ended it takes only what is buffered, since a process left in the
// background may hold the other end for ever.
func drain(output *os.File, to io.Writer) {
	if to == nil {
		to = io.Discard
	}
	_, err := io.Copy(to, struct{ io.Reader }{output})
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		if err != nil && !errors.Is(err, unix.EIO) {
			_ = output.Close() // nobody is listening, so the command must not block
		}
		return
	}
	const largestPipe = 1 << 20
	buffer := make([]byte, 32<<10)
	jsonsock.WithDescriptor(output, func(fd int) {
		for taken := 0; taken < largestPipe; {
			n, err := unix.Read(fd, buffer)
			if err != nil || n == 0 {
				return
			}
			if _, err := to.Write(buffer[:n]); err != nil {
				return
			}
			taken += n
		}
	})
}

func followSize(terminal *os.File, sizes <-chan TerminalSize, finished <-chan struct{}) {
	for {
		select {
		case size, ok := <-sizes:
			if !ok {
				return
			}
			resize(terminal, size)
		case <-finished:
			return
		}
	}
}

// resize ignores the 0 by 0 that Nomad sends where it knows no size.
func resize(terminal *os.File, size TerminalSize) {
	if size.Height <= 0 || size.Width <= 0 {
		return
	}
	window := &unix.Winsize{Row: uint16(min(size.Height, math.MaxUint16)), Col: uint16(min(size.Width, math.MaxUint16))}
	jsonsock.WithDescriptor(terminal, func(fd int) {
		_ = unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, window) // fails only once it has hung up
	})
}
