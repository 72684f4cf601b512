package control

import (
	"context"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
)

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

// A ProxyReporter describes the running proxies of one allocation, by task.
type ProxyReporter interface {
	ProxiesOf(ctx context.Context, allocID string) map[string]mesh.Status
}
