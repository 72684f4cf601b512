// Package nomad holds the names by which Nomad knows the driver and its tasks.
package nomad

import "net/netip"

const (
	// DriverName is what jobs call the driver.
	DriverName = "leaf"
	// PluginName is the name of the binary, and of its plugin block.
	PluginName = "nomad-driver-leaf"
)

// Task identifies one task of one allocation, over all of its restarts. Every
// field comes from Nomad, and none from the job's environment. Task handles hold
// it as JSON, so the tags are a stored format.
type Task struct {
	AllocID string `json:"alloc_id"`
	Name    string `json:"name"`
	Group   string `json:"group"`
	// Nomad 1.4 and 1.5 leave Namespace, JobID and ParentJobID empty.
	Namespace   string `json:"namespace"`
	JobID       string `json:"job_id"`
	ParentJobID string `json:"parent_job_id,omitempty"`
	JobName     string `json:"job_name"`
	AllocDir    string `json:"alloc_dir"`
	// Addresses are those that Nomad gave the allocation.
	Addresses []netip.Addr `json:"addresses,omitempty"`
	// NetworkNamespace is the path of the group's, and is empty on the host's network.
	NetworkNamespace string `json:"network_namespace,omitempty"`
}
