package control

import "github.com/nomad-driver-leaf/nomad-driver-leaf/internal/record"

// Plugin describes a running plugin.
type Plugin struct {
	// Build is its version.
	Build string
	// Report is nil if the plugin is too old to give one.
	Report *Report
}

// Report is what a running plugin knows. It holds no token or key.
type Report struct {
	Health   Health   `json:"health"`
	Settings Settings `json:"settings"`
	// Tasks comes from memory, so it is right even when state_dir cannot be written.
	Tasks []record.Status `json:"tasks"`
}

// Health is what the plugin tells Nomad: whether a task could start and renew.
type Health struct {
	Ready bool `json:"ready"`
	// Reason is set unless Ready.
	Reason string `json:"reason,omitempty"`
}

// A Reporter is a Renewer that also describes the plugin.
type Reporter interface {
	Renewer
	Report() Report
}
