package driver

import (
	"encoding/json"
	"fmt"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver/workloadapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/policy"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
)

// handleVersion changes only when an older release could misread a handle.
// Added fields keep it, so that a rollback still recovers every task.
const handleVersion = 1

// handleState is the stored part of a handle: all that recovery needs, since
// Nomad returns no task config after a client restart. Nomad saves it once and
// keeps it on disk, so it holds nothing that changes, and no key, variable or
// args. The rest of Config is as the job wrote it, after interpolation.
type handleState struct {
	nomad.Task

	Config     config.Task `json:"config"`
	StderrPath string      `json:"stderr_path"`

	UID         uint32 `json:"uid"`
	GID         uint32 `json:"gid"`
	DynamicUser bool   `json:"dynamic_user,omitempty"`

	StateDir  string    `json:"state_dir"`
	BootID    string    `json:"boot_id"`
	StartedAt time.Time `json:"started_at"`
	// Shim is nil for a task that only supplies files.
	Shim  *shim.Ref   `json:"shim,omitempty"`
	Proxy *proxyState `json:"proxy,omitempty"`
	// SocketLink is set if the Workload API needs a shorter path.
	SocketLink *workloadapi.Link `json:"socket_link,omitempty"`
}

func (d *Driver) newHandleState(spec TaskSpec, user policy.User, proxy *proxyState) (handleState, error) {
	bootID, err := proc.ReadBootID()
	spec.Config.Args = nil // they may hold a secret, and only the start needs them
	return handleState{
		Task: spec.task(), Config: spec.Config, StderrPath: spec.StderrPath,
		UID: user.UID, GID: user.GID, DynamicUser: user.Dynamic, StateDir: d.config.StateDir, BootID: bootID, Proxy: proxy,
		SocketLink: socketLink(spec),
	}, err
}

func encodeHandle(taskID string, state handleState) (Handle, error) {
	data, err := json.Marshal(state)
	if err != nil {
		return Handle{}, fmt.Errorf("encode the task's handle: %w", err)
	}
	return Handle{TaskID: taskID, Version: handleVersion, State: data}, nil
}

func decodeHandle(handle Handle) (handleState, error) {
	var state handleState
	if handle.Version != handleVersion {
		return state, fmt.Errorf("the task's handle has format version %d, and this release reads version %d", handle.Version, handleVersion)
	}
	if err := json.Unmarshal(handle.State, &state); err != nil {
		return state, fmt.Errorf("read the task's handle: %w", err)
	}
	return state, nil
}
