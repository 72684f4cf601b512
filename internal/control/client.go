package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"syscall"
)

// ErrNotRunning means that no plugin listens in the state directory.
var ErrNotRunning = errors.New("the plugin is not running")

// Ping returns the version of the plugin that runs in stateDir.
func Ping(ctx context.Context, stateDir string) (string, error) {
	answer, err := call(ctx, stateDir, request{Version: protocolVersion, Operation: opPing})
	return answer.Build, err
}

// Inspect describes the plugin that runs in stateDir.
func Inspect(ctx context.Context, stateDir string) (Plugin, error) {
	answer, err := call(ctx, stateDir, request{Version: protocolVersion, Operation: opPing, WantReport: true})
	return Plugin{Build: answer.Build, Report: answer.Report}, err
}

// Vacant reports whether no plugin listens in stateDir.
func Vacant(ctx context.Context, stateDir string) bool {
	conn, err := dial(ctx, stateDir)
	if err == nil {
		_ = conn.Close() // nothing was written
	}
	return nobodyListens(err)
}

func nobodyListens(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED)
}

// Renew has the plugin renew one task's certificate, and returns its message.
func Renew(ctx context.Context, stateDir, allocID, task string) (string, error) {
	answer, err := call(ctx, stateDir, request{Version: protocolVersion, Operation: opRenew, AllocID: allocID, Task: task})
	return answer.Message, err
}

func call(ctx context.Context, stateDir string, req request) (reply, error) {
	conn, err := dial(ctx, stateDir)
	if nobodyListens(err) {
		return reply{}, ErrNotRunning
	}
	if err != nil {
		return reply{}, fmt.Errorf("reach the plugin in %s: %w", stateDir, err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()

	var answer reply
	if err = json.NewEncoder(conn).Encode(req); err == nil {
		err = json.NewDecoder(io.LimitReader(conn, maxReplyBytes)).Decode(&answer)
	}
	switch {
	case err != nil && ctx.Err() != nil:
		return reply{}, fmt.Errorf("the plugin did not answer: %w", context.Cause(ctx))
	case err != nil:
		return reply{}, fmt.Errorf("the plugin stopped before it answered: %w", err)
	case answer.Error != "":
		return reply{}, errors.New(answer.Error)
	}
	return answer, nil
}

func dial(ctx context.Context, stateDir string) (net.Conn, error) {
	dir, err := openSocketDir(stateDir)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	var dialer net.Dialer
	return dialer.DialContext(ctx, "unix", dir.path(socketName))
}
