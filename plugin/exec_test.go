package plugin

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/driver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/plugin/proto"
)

type (
	execRequest  = proto.ExecTaskStreamingRequest
	execResponse = proto.ExecTaskStreamingResponse
	execIO       = proto.ExecTaskStreamingIOOperation
)

func untilKilled(ctx context.Context, _ driver.Session) (driver.Exit, error) {
	<-ctx.Done()
	return driver.Exit{Code: 137, Signal: 9}, nil
}

func TestExecKeepsTheEndOfEachOutput(t *testing.T) {
	filler := bytes.Repeat([]byte("x"), maxExecOutput)
	fake := &fakeDriver{exec: func(_ context.Context, s driver.Session) (driver.Exit, error) {
		_, _ = fmt.Fprintf(s.Stdout, "start%send", filler)
		_, _ = fmt.Fprint(s.Stderr, "warning")
		return driver.Exit{}, nil
	}}
	got := must(serve(t, fake).ExecTask(t.Context(), &proto.ExecTaskRequest{TaskId: "id", Command: []string{"check"}}))(t)
	fake.wantCall(t, "id", []string{"check"}, false)
	equal(t, got, &proto.ExecTaskResponse{
		Stdout: append(filler[3:], "endwarning"...), Stderr: []byte("warning"),
		Result: &proto.ExitResult{}, // Nomad's client would crash on none
	})
}

func TestExecEnforcesItsTimeout(t *testing.T) {
	_, err := serve(t, &fakeDriver{exec: untilKilled}).ExecTask(t.Context(), &proto.ExecTaskRequest{Timeout: durationpb.New(time.Millisecond)})
	equal(t, status.Code(err), codes.DeadlineExceeded)
}

func session(ctx context.Context, t *testing.T, fake *fakeDriver, requests ...*execRequest) proto.Driver_ExecTaskStreamingClient {
	t.Helper()
	stream := must(serve(t, fake).ExecTaskStreaming(ctx))(t)
	for _, request := range requests {
		if err := stream.Send(request); err != nil {
			t.Fatal(err)
		}
	}
	return stream
}

func setup() *execRequest {
	return &execRequest{Setup: &proto.ExecTaskStreamingRequest_Setup{TaskId: "id", Command: []string{"sh"}, Tty: true}}
}

func TestExecSession(t *testing.T) {
	fake := &fakeDriver{exec: func(_ context.Context, s driver.Session) (driver.Exit, error) {
		typed, err := io.ReadAll(s.Stdin)
		_, _ = s.Stdout.Write(typed)
		_, _ = fmt.Fprint(s.Stderr, <-s.Resize)
		return driver.Exit{Code: 3}, err
	}}
	size := func(height, width int32) *execRequest {
		return &execRequest{TtySize: &proto.ExecTaskStreamingRequest_TerminalSize{Height: height, Width: width}}
	}
	stream := session(t.Context(), t, fake, setup(), size(1, 1), size(24, 80), size(0, 0),
		&execRequest{Stdin: &execIO{Data: []byte("a")}}, &execRequest{}, &execRequest{Stdin: &execIO{Data: []byte("b"), Close: true}})
	for _, want := range []*execResponse{
		{Stdout: &execIO{Data: []byte("ab")}},
		{Stderr: &execIO{Data: []byte("{24 80}")}},
		{Exited: true, Result: &proto.ExitResult{ExitCode: 3}},
	} {
		equal(t, must(stream.Recv())(t), want)
	}
	fake.wantCall(t, "id", []string{"sh"}, true)
}

// TestMain's check for leaked goroutines covers the input that is never read.
func TestHangingUpKillsTheCommand(t *testing.T) {
	killed := make(chan struct{})
	fake := &fakeDriver{exec: func(ctx context.Context, s driver.Session) (driver.Exit, error) {
		defer close(killed)
		_, _ = s.Stdin.Read(make([]byte, 1))
		_, _ = fmt.Fprint(s.Stdout, "busy")
		return untilKilled(ctx, s)
	}}
	ctx, hangUp := context.WithCancel(t.Context())
	must(session(ctx, t, fake, setup(), &execRequest{Stdin: &execIO{Data: []byte("more than is read")}}).Recv())(t)
	hangUp()
	select {
	case <-killed:
	case <-time.After(time.Minute):
		t.Error("the command outlived its session")
	}
}

func TestASessionThatCannotStartTellsItsUserWhy(t *testing.T) {
	stream := session(t.Context(), t, &fakeDriver{exec: func(context.Context, driver.Session) (driver.Exit, error) {
		return driver.Exit{}, errors.New("no such program")
	}}, setup())
	equal(t, must(stream.Recv())(t), &execResponse{Stderr: &execIO{Data: []byte("no such program\r\n")}})
	equal(t, must(stream.Recv())(t), &execResponse{Exited: true, Result: &proto.ExitResult{ExitCode: 126}})
}

func TestASessionBeginsWithItsSetup(t *testing.T) {
	_, err := session(t.Context(), t, &fakeDriver{}, &execRequest{}).Recv()
	equal(t, status.Code(err), codes.InvalidArgument)
}

// Nomad drops the replies that it has not read yet if it cannot pass on some input.
// A heartbeat can come at any time, also after the caller has closed its input.
func TestASessionStaysOpenAfterItsExit(t *testing.T) {
	ended := make(chan time.Time, 1)
	fake := &fakeDriver{exec: func(_ context.Context, s driver.Session) (driver.Exit, error) {
		_, err := io.ReadAll(s.Stdin)
		ended <- time.Now()
		return driver.Exit{Code: 3}, err
	}}
	stream := session(t.Context(), t, fake, setup(), &execRequest{Stdin: &execIO{Close: true}})
	equal(t, must(stream.Recv())(t), &execResponse{Exited: true, Result: &proto.ExitResult{ExitCode: 3}})
	_, err := stream.Recv()
	if open := time.Since(<-ended); !errors.Is(err, io.EOF) || open < execLinger {
		t.Errorf("the stream ended with %v after %s, want its end after %s", err, open, execLinger)
	}
}
