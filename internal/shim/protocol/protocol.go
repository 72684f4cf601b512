// Package protocol is what the plugin and a shim say to each other, and the files
// that they share.
package protocol

import (
	"errors"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// Version covers the messages below and the files in a shim's
// directory. Shims outlive upgrades and rollbacks, so:
//
//   - Both sides ignore fields that they do not know. A new optional field
//     needs no new version.
//   - A shim answers every version up to its own, and a plugin sends none above
//     Ref.Protocol.
//   - The fixtures in testdata/v1 never change.
//
// A connection carries one request and its reply, each a line of JSON. An exec
// gets a second reply when its command ends, and ends if the connection does.
//
// Version 2 adds the operations on a proxy.
const Version = 2

// Operation is what a request asks for.
type Operation string

// The operations.
const (
	OpWait    Operation = "wait"
	OpSignal  Operation = "signal"
	OpNotify  Operation = "notify"
	OpStop    Operation = "stop"
	OpRestart Operation = "restart"
	OpExec    Operation = "exec"

	// OpConfigureProxy brings a snapshot, and a socket on which the proxy reports.
	OpConfigureProxy Operation = "configure_proxy"
	// OpProxyReport brings only the socket.
	OpProxyReport Operation = "proxy_report"
)

// Request goes from the plugin to a shim.
type Request struct {
	Version int `json:"version"`
	// Token proves that the caller can read the shim's directory. Landlock lets
	// a task that runs as the client's own user connect, but not read.
	Token     string         `json:"token"`
	Operation Operation      `json:"op"`
	Signal    syscall.Signal `json:"signal,omitempty"`
	Timeout   time.Duration  `json:"timeout_ns,omitempty"`
	Command   []string       `json:"command,omitempty"`
	// Env changes variables for every process that the shim starts from now on.
	Env map[string]string `json:"env,omitempty"`
	// Without TTY an exec brings three descriptors. With it, the reply brings one.
	TTY    bool `json:"tty,omitempty"`
	Height int  `json:"height,omitempty"`
	Width  int  `json:"width,omitempty"`
	// Listeners is all that the proxy should have from now on.
	Listeners []Listener `json:"listeners,omitempty"`
}

// Reply answers a Request.
type Reply struct {
	Error string `json:"error,omitempty"`
	Code  string `json:"code,omitempty"`
	Exit  *Exit  `json:"exit,omitempty"`
}

const (
	codeNotRunning = "not_running"
	codeNotReady   = "not_ready"
	codeJobError   = "job_error"
)

// ReplyFor returns the reply that carries err, which may be nil.
func ReplyFor(err error) Reply {
	switch {
	case err == nil:
		return Reply{}
	case errfix.IsJobError(err):
		return Reply{Error: err.Error(), Code: codeJobError}
	case errors.Is(err, ErrNotRunning):
		return Reply{Error: err.Error(), Code: codeNotRunning}
	case errors.Is(err, wait.ErrNotReady):
		return Reply{Error: err.Error(), Code: codeNotReady}
	default:
		return Reply{Error: err.Error()}
	}
}

// Err undoes ReplyFor.
func (r Reply) Err() error {
	switch {
	case r.Code == codeNotRunning:
		return ErrNotRunning
	case r.Code == codeNotReady:
		return wait.ErrNotReady
	case r.Code == codeJobError:
		return errfix.JobErrorf("%s", r.Error)
	case r.Error != "":
		return errors.New(r.Error)
	default:
		return nil
	}
}

// MaxMessage is beyond what the kernel takes as arguments and environment.
const MaxMessage = 8 << 20

// ErrNotRunning means that the task has ended, or is being stopped.
var ErrNotRunning = errors.New("the task's process is not running")

const (
	// SettleTime is the least age at which a process gets a reload signal. Some
	// runtimes, Go's and Java's among them, catch every signal from the first
	// instruction and still die of it until the program asks for it.
	SettleTime = 3 * time.Second
	// SignalKillWindow is how soon after a reload signal a death by that signal
	// counts as caused by it.
	SignalKillWindow = 5 * time.Second
	// SignalRepublish asks a shim to put its socket and files back.
	SignalRepublish = unix.SIGUSR1
)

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

// Failure returns the Exit of a process whose true result is unknown.
func Failure(reason string) Exit { return Exit{Code: 1, At: time.Now(), Failure: reason} }
