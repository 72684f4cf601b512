package config

import (
	"io/fs"
	"net/netip"
	"syscall"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/rlimit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
)

// Task is a job's config block, checked and with defaults applied.
//
// Task handles hold it as JSON, so the tags are a stored format.
type Task struct {
	Service string `json:"service"`

	// Command is empty for a task that only supplies files, or is only a proxy.
	Command string           `json:"command,omitempty"`
	Args    []string         `json:"args,omitempty"`
	WorkDir string           `json:"work_dir,omitempty"`
	Unveil  []sandbox.Unveil `json:"unveil,omitempty"`

	Ulimits []rlimit.Limit `json:"ulimits,omitempty"`
	// PidsLimit is 0 for no limit.
	PidsLimit int64 `json:"pids_limit,omitempty"`

	ChangeMode ChangeMode `json:"change_mode"`
	// RootsChangeMode is empty where the job left it out; see Modes.
	RootsChangeMode ChangeMode     `json:"roots_change_mode,omitempty"`
	ChangeSignal    syscall.Signal `json:"change_signal"`
	ChangeScript    *Script        `json:"change_script,omitempty"`
	RestartSignal   syscall.Signal `json:"restart_signal"`
	RestartTimeout  time.Duration  `json:"restart_timeout"`
	// Splay is nil where the job left it out; see SplayFor.
	Splay *time.Duration `json:"splay,omitempty"`
	// Stagger is 0 for random delays. StaggerSlot is nil for the allocation's index.
	Stagger     time.Duration `json:"stagger,omitempty"`
	StaggerSlot *int          `json:"stagger_slot,omitempty"`
	ReloadCheck *ReloadCheck  `json:"reload_check,omitempty"`

	DNSNames    []string     `json:"dns_names,omitempty"`
	IPAddresses []netip.Addr `json:"ip_addresses,omitempty"`

	KeyType     identity.KeyType `json:"key_type"`
	KeyPerms    fs.FileMode      `json:"key_perms"`
	PKCS12      *PKCS12          `json:"pkcs12,omitempty"`
	WorkloadAPI bool             `json:"workload_api,omitempty"`

	Deliver []Deliver `json:"deliver,omitempty"`

	// Proxy is nil for a task without one. If it is empty, the listeners are those of
	// the allocation's sidecar registration.
	Proxy *mesh.Listeners `json:"proxy,omitempty"`
}

// HasProcess is false for a task that only supplies files.
func (t Task) HasProcess() bool { return t.Command != "" || t.Proxy != nil }

// PKCS12 is the pkcs12 block.
type PKCS12 struct {
	Password string `json:"password"`
}

// Deliver is one deliver block: a sibling task that also gets the bundle.
type Deliver struct {
	Task string `json:"task"`
	// Owner is user[:group], by name or by number.
	Owner           string         `json:"owner"`
	ChangeMode      ChangeMode     `json:"change_mode"`
	RootsChangeMode ChangeMode     `json:"roots_change_mode,omitempty"`
	ChangeSignal    syscall.Signal `json:"change_signal"`
	ReloadCheck     *ReloadCheck   `json:"reload_check,omitempty"`
	WorkloadAPI     bool           `json:"workload_api,omitempty"`
}
