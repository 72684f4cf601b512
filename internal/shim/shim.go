// Package shim starts a task's process under a small supervisor that outlives the
// plugin, and drives that supervisor from the plugin.
//
// The supervisor is this binary, started again: see package supervisor. It serves
// a versioned protocol on a socket, so any later build of the plugin can take it
// over.
package shim

import (
	"errors"
	"io"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
)

var (
	// ErrNotRunning means that the task has ended, or is being stopped.
	ErrNotRunning = protocol.ErrNotRunning
	// ErrDetached ends the calls that were waiting when Detach was called.
	ErrDetached = errors.New("no longer attached to the task's process")
)

type (
	// Spec describes a task's process.
	Spec = protocol.Spec
	// Ref identifies a shim.
	Ref = proc.Ref
	// Exit is how a process ended.
	Exit = protocol.Exit
)

// Session is a command to run inside a task. Package driver exports it, so its
// fields are public API.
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
