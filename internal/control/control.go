// Package control lets the command line reach the running plugin, through a
// socket in state_dir that only root and the client's user can use.
//
// A connection carries one JSON request and one JSON reply. After an upgrade
// the command is newer than the plugin until the client restarts, so fields may
// be added freely, and protocolVersion changes only when a meaning does.
package control

import (
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
)

const (
	protocolVersion = 1
	socketName      = "control.sock"
	maxRequestBytes = 64 << 10
	// maxReplyBytes holds the report of 2,000 tasks that each have the most names allowed.
	maxReplyBytes = 64 << 20
)

type operation string

const (
	opPing  operation = "ping"
	opRenew operation = "renew"
)

type request struct {
	Version   int       `json:"version"`
	Operation operation `json:"operation"`
	AllocID   string    `json:"alloc_id,omitempty"`
	Task      string    `json:"task,omitempty"`
	// WantReport goes with a ping, which every release answers.
	WantReport bool `json:"want_report,omitempty"`
}

type reply struct {
	Version int     `json:"version"`
	Build   string  `json:"build"`
	Message string  `json:"message,omitempty"`
	Error   string  `json:"error,omitempty"`
	Report  *Report `json:"report,omitempty"`
}

// Plugin describes a running plugin.
type Plugin struct {
	// Build is its version.
	Build string
	// Report is nil if the plugin is too old to give one.
	Report *Report
}

// Report is what a running plugin knows. It holds no token or key.
type Report struct {
	Health   Health         `json:"health"`
	Settings config.Summary `json:"settings"`
	// Tasks comes from memory, so it is right even when state_dir cannot be written.
	Tasks []state.Status `json:"tasks"`
	// Unclaimed lists the tasks whose records say that they run, but which Nomad
	// has not handed to this plugin. Nothing renews their certificates.
	Unclaimed []state.TaskID `json:"unclaimed,omitempty"`
}

// Health is what the plugin tells Nomad: whether a task could start and renew.
type Health struct {
	Ready bool `json:"ready"`
	// Reason is set unless Ready.
	Reason string `json:"reason,omitempty"`
	// Fix is the end of Reason that says what to do, if that is known.
	Fix string `json:"fix,omitempty"`
	// Impaired says why some tasks cannot start or renew though the node is Ready.
	// Nomad is not told, since others can. It ends in ImpairedFix, if that is known.
	Impaired    string `json:"impaired,omitempty"`
	ImpairedFix string `json:"impaired_fix,omitempty"`
}

// A Reporter is a Renewer that also describes the plugin.
type Reporter interface {
	Renewer
	Report() Report
}
