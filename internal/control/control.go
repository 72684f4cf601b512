// Package control lets the command line reach the running plugin, through a
// socket in state_dir that only root and the client's user can use.
//
// A connection carries one JSON request and one JSON reply. After an upgrade
// the command is newer than the plugin until the client restarts, so fields may
// be added freely, and protocolVersion changes only when a meaning does.
package control

import (
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/probe"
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
	opProbe operation = "probe"
)

type request struct {
	Version   int       `json:"version"`
	Operation operation `json:"operation"`
	AllocID   string    `json:"alloc_id,omitempty"`
	Task      string    `json:"task,omitempty"`
	// WantReport goes with a ping, which every release answers.
	WantReport bool `json:"want_report,omitempty"`
	// WantProxies does too, and asks for those of AllocID.
	WantProxies bool         `json:"want_proxies,omitempty"`
	Target      probe.Target `json:"target,omitzero"`
}

type reply struct {
	Version int     `json:"version"`
	Build   string  `json:"build"`
	Message string  `json:"message,omitempty"`
	Error   string  `json:"error,omitempty"`
	Report  *Report `json:"report,omitempty"`
	// Proxies is keyed by task.
	Proxies map[string]mesh.Status `json:"proxies,omitempty"`
	Probe   probe.Report           `json:"probe,omitzero"`
}
