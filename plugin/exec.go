package plugin

import (
	"bytes"
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/driver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/tail"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/plugin/proto"
)

// maxExecOutput bounds what a script check can make the plugin hold, for each
// of its two outputs.
const maxExecOutput = 64 << 10

// cannotExecute is a shell's exit code for a command that it could not run.
const cannotExecute = 126

// execLinger is how long a session stays open after its exit, unless the caller hangs up.
const execLinger = time.Second

// ExecTask serves script checks and the change scripts of templates.
func (s *driverService) ExecTask(ctx context.Context, req *proto.ExecTaskRequest) (*proto.ExecTaskResponse, error) {
	if timeout := req.GetTimeout().AsDuration(); timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	stdout, stderr := &tail.Buffer{Limit: maxExecOutput}, &tail.Buffer{Limit: maxExecOutput}
	exit, err := s.driver.Exec(ctx, req.GetTaskId(), driver.Session{Command: req.GetCommand(), Stdout: stdout, Stderr: stderr})
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return nil, failure(codes.DeadlineExceeded, errors.New("the command was killed after its timeout of "+req.GetTimeout().AsDuration().String()))
	}
	if err := errors.Join(err, exit.Err); err != nil {
		return nil, failure(codes.Unknown, err)
	}
	// Nomad shows only the first of the two, in which raw_exec puts both.
	return &proto.ExecTaskResponse{Stdout: slices.Concat(stdout.Bytes(), stderr.Bytes()), Stderr: stderr.Bytes(), Result: exitResult(exit)}, nil
}

type execStream = grpc.BidiStreamingServer[proto.ExecTaskStreamingRequest, proto.ExecTaskStreamingResponse]

// ExecTaskStreaming serves nomad alloc exec.
func (s *driverService) ExecTaskStreaming(stream execStream) error {
	first, err := stream.Recv()
	if err != nil {
		return failure(codes.InvalidArgument, err)
	}
	setup := first.GetSetup()
	if setup == nil {
		return failure(codes.InvalidArgument, errors.New("an exec session must begin with its command"))
	}

	stdin, feed := io.Pipe()
	resize := make(chan driver.TerminalSize, 1)
	// Nothing can interrupt Recv but this method's return, so the goroutine is
	// not awaited. Closing stdin frees it from a write that nobody reads.
	defer func() { _ = stdin.Close() }()
	go receiveInput(stream, feed, resize)

	replies := &execReplies{stream: stream}
	stderr := execOutput{replies: replies, stderr: true}
	exit, err := s.driver.Exec(stream.Context(), setup.GetTaskId(), driver.Session{
		Command: setup.GetCommand(),
		TTY:     setup.GetTty(),
		Stdin:   stdin,
		Stdout:  execOutput{replies: replies},
		Stderr:  stderr,
		Resize:  resize,
	})
	if err := errors.Join(err, exit.Err); err != nil {
		// Of a gRPC error, nomad alloc exec shows its user only "unexpected EOF".
		lineEnd := "\n"
		if setup.GetTty() {
			lineEnd = "\r\n"
		}
		_, _ = io.WriteString(stderr, err.Error()+lineEnd)
		exit = driver.Exit{Code: cannotExecute}
	}
	if err := replies.send(&proto.ExecTaskStreamingResponse{Exited: true, Result: exitResult(exit)}); err != nil {
		return err
	}
	// Input or a heartbeat may be on its way. If Nomad finds the stream closed
	// for it, it drops the replies that it has not read, the exit too.
	_ = stdin.Close()
	wait.Sleep(stream.Context(), execLinger)
	return nil
}

// receiveInput passes on keystrokes and terminal sizes until the stream ends.
func receiveInput(stream execStream, stdin io.WriteCloser, resize chan driver.TerminalSize) {
	defer func() { _ = stdin.Close() }()
	for {
		message, err := stream.Recv()
		if err != nil {
			return
		}
		if size := message.GetTtySize(); size.GetHeight() > 0 && size.GetWidth() > 0 {
			select {
			case <-resize: // only the newest size matters
			default:
			}
			resize <- driver.TerminalSize{Height: int(size.GetHeight()), Width: int(size.GetWidth())}
		}
		if data := message.GetStdin().GetData(); len(data) > 0 {
			_, _ = stdin.Write(data) // input after the end is dropped
		}
		if message.GetStdin().GetClose() {
			_ = stdin.Close()
		}
	}
}

// execReplies lets both outputs share a stream, which takes one sender at a time.
type execReplies struct {
	mu     sync.Mutex
	stream execStream
}

func (r *execReplies) send(reply *proto.ExecTaskStreamingResponse) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.stream.Send(reply)
}

type execOutput struct {
	replies *execReplies
	stderr  bool
}

func (o execOutput) Write(data []byte) (int, error) {
	// gRPC may use a message after Send returns, and the caller reuses data.
	chunk := &proto.ExecTaskStreamingIOOperation{Data: bytes.Clone(data)}
	reply := &proto.ExecTaskStreamingResponse{Stdout: chunk}
	if o.stderr {
		reply = &proto.ExecTaskStreamingResponse{Stderr: chunk}
	}
	if err := o.replies.send(reply); err != nil {
		return 0, err
	}
	return len(data), nil
}
