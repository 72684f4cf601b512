package protocol

import (
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
)

const (
	// Argument follows the program's name on a shim's command line.
	Argument = "shim"
	// LaunchFD is the socket on which a new shim learns what to run.
	LaunchFD = 3
)

// Spec describes a task's process.
type Spec struct {
	sandbox.Config

	AllocID string
	// Command is empty for a task that is only a proxy.
	Command string
	Args    []string
	// Env gains HOME, USER, LOGNAME and TMPDIR, unless the job set them.
	Env map[string]string
	// WorkDir is empty for the task's directory.
	WorkDir string
	// The shim opens the log pipes only once it has its Launch. If it opened them and
	// then exited for lack of one, Nomad would stop reading them.
	StdoutPath, StderrPath string

	DNS       *sandbox.DNS
	Resources cgroup.Resources
	// Proxy is nil for a task without one.
	Proxy *ProxyConfig

	// Event, if set, is told what the job should know of a start that has succeeded.
	Event func(message string) `json:"-"`
}

// Launch tells a new shim what to run. Both ends are the same build, so it is not
// part of the versioned protocol.
type Launch struct {
	Spec

	Dir Dir
	Ref proc.Ref
}

// LaunchReport is a line from a new shim: a step that it is about to take or,
// without one, the result.
type LaunchReport struct {
	Reply

	Step    string   `json:"step,omitempty"`
	Notices []string `json:"notices,omitempty"`
}
