package control

import (
	"context"
	"errors"
	"fmt"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/probe"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/jsonsock"
)

// ErrNotRunning means that no plugin listens in the state directory.
var ErrNotRunning = errors.New("the plugin is not running")

// Inspect describes the plugin that runs in stateDir.
func Inspect(ctx context.Context, stateDir string) (Plugin, error) {
	answer, err := call(ctx, stateDir, request{Version: protocolVersion, Operation: opPing, WantReport: true})
	return Plugin{Build: answer.Build, Report: answer.Report}, err
}

// Proxies describes the running proxies of one allocation, by task.
func Proxies(ctx context.Context, stateDir, allocID string) (map[string]mesh.Status, error) {
	answer, err := call(ctx, stateDir, request{Version: protocolVersion, Operation: opPing, AllocID: allocID, WantProxies: true})
	return answer.Proxies, err
}

// Vacant reports whether no plugin listens in stateDir.
func Vacant(stateDir string) bool {
	conn, err := dial(stateDir)
	if err == nil {
		_ = conn.Close() // nothing was written
	}
	return jsonsock.NobodyListens(err)
}

// Renew has the plugin renew one task's certificate, and returns its message.
func Renew(ctx context.Context, stateDir, allocID, task string) (string, error) {
	answer, err := call(ctx, stateDir, request{Version: protocolVersion, Operation: opRenew, AllocID: allocID, Task: task})
	return answer.Message, err
}

// Probe has the plugin call a target as one task, whose key stays with the plugin.
func Probe(ctx context.Context, stateDir string, as state.TaskID, target probe.Target) (probe.Report, error) {
	answer, err := call(ctx, stateDir, request{Version: protocolVersion, Operation: opProbe, AllocID: as.AllocID, Task: as.Task, Target: target})
	return answer.Probe, err
}

func call(ctx context.Context, stateDir string, req request) (reply, error) {
	conn, err := dial(stateDir)
	if jsonsock.NobodyListens(err) {
		return reply{}, ErrNotRunning
	}
	if err != nil {
		return reply{}, fmt.Errorf("reach the plugin in %s: %w", stateDir, err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()

	var answer reply
	if err = conn.Send(req); err == nil {
		err = conn.Receive(&answer)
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

func dial(stateDir string) (*jsonsock.Conn, error) {
	return jsonsock.Dial(stateDir, socketName, maxReplyBytes)
}
