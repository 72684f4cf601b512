// Package shim runs one task's process under a small supervisor that outlives
// the plugin, and drives that supervisor from the plugin.
//
// The supervisor is this binary, started again. It holds the log pipes, is the
// parent or subreaper of everything that the task starts, and ends with the
// task, leaving the result in its directory. It serves a versioned protocol on
// a socket there, so any later build of the plugin can take it over.
package shim

import (
	"errors"
	"io"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/account"
)

var (
	// ErrGone means that the machine has rebooted since the task started.
	ErrGone = errors.New("the task's process ended with a reboot")
	// ErrNotRunning means that the task has ended, or is being stopped.
	ErrNotRunning = errors.New("the task's process is not running")
	// ErrDetached ends the calls that were waiting when Detach was called.
	ErrDetached = errors.New("no longer attached to the task's process")
)

// JobError is a failure of Start that is the job's own mistake. Any other is
// trouble on the node, which a later attempt may not meet.
type JobError = sandbox.JobError

// Spec describes a task's process.
type Spec struct {
	AllocID  string
	Task     string
	AllocDir string

	Command string
	Args    []string
	// Env gains HOME, USER, LOGNAME and TMPDIR, unless the job set them.
	Env map[string]string
	// WorkDir is empty for the task's directory.
	WorkDir string

	StdoutPath string
	StderrPath string

	User     account.User
	LowPorts bool

	NetworkNamespace string
	DNS              *sandbox.DNS
	Resources        cgroup.Resources

	// See sandbox.Config.
	Landlock bool
	Unveil   []sandbox.Unveil
	Hide     []string
}

// Ref identifies a shim for as long as the machine stays up, and holds no
// secret. Its tags are a stored format.
type Ref struct {
	// Protocol is the newest version that the shim speaks.
	Protocol int    `json:"protocol"`
	BootID   string `json:"boot_id"`
	PID      int    `json:"pid"`
	// StartTime, in ticks since boot, tells the shim from a later holder of its pid.
	StartTime uint64       `json:"start_time"`
	Cgroup    cgroup.Group `json:"cgroup,omitzero"`
}

// Exit is how a process ended. Its tags are a stored format.
type Exit struct {
	// Code is 128+n for death by signal n.
	Code      int       `json:"code"`
	Signal    int       `json:"signal,omitempty"`
	OOMKilled bool      `json:"oom_killed,omitempty"`
	At        time.Time `json:"at"`
	// Failure says why there is no true result. Code is then not 0.
	Failure string `json:"failure,omitempty"`
}

func failure(reason string) Exit { return Exit{Code: 1, At: time.Now(), Failure: reason} }

// Session is a command to run inside a task.
type Session struct {
	Command []string
	TTY     bool
	// Stdin may be nil. Its end closes the command's input. A read that is
	// pending when the command ends is abandoned, not waited for.
	Stdin io.Reader
	// Stdout and Stderr may be nil. With TTY, all output goes to Stdout.
	Stdout io.Writer
	Stderr io.Writer
	Resize <-chan TerminalSize
}

// TerminalSize is a terminal's size in characters.
type TerminalSize struct {
	Height int
	Width  int
}
