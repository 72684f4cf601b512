package driver

import (
	"errors"
	"net/netip"
	"path/filepath"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/volume"
)

// ErrTaskNotFound means that this plugin has neither started nor recovered a task.
var ErrTaskNotFound = errors.New("task not found")

// TaskSpec is what Nomad says about a task that it asks us to start.
type TaskSpec struct {
	// ID is new for each start; AllocID and Name stay the same across restarts.
	ID      string
	AllocID string
	Name    string
	Group   string

	// Namespace, JobID and ParentJobID come from Nomad, so a job cannot forge them. Nomad
	// 1.4 and 1.5 leave them empty.
	Namespace   string
	JobID       string
	ParentJobID string
	JobName     string

	Config config.Task
	Env    map[string]string
	User   string

	AllocDir   string
	StdoutPath string
	StderrPath string

	Resources Resources
	// NetworkNamespace is the path of the group's namespace, empty in host mode.
	NetworkNamespace string
	DNS              *DNS
	// Addresses are those that Nomad gave the allocation.
	Addresses []netip.Addr
	// Mounts and Devices hold the task-side paths of what the job asked for.
	Mounts  []string
	Devices []string
	// Volumes describes the Mounts. A path in Mounts that it lacks is refused.
	Volumes []Volume
}

// Volume is one volume_mount block.
type Volume struct {
	// Source is the volume's path on the host.
	Source      string
	Destination string
	ReadOnly    bool
	// FollowHost shows what the host mounts within the volume after the start.
	FollowHost bool
}

func (s TaskSpec) task() nomad.Task {
	return nomad.Task{
		AllocID: s.AllocID, Name: s.Name, Group: s.Group, AllocDir: s.AllocDir, Addresses: s.Addresses, NetworkNamespace: s.NetworkNamespace,
		Namespace: s.Namespace, JobID: s.JobID, ParentJobID: s.ParentJobID, JobName: s.JobName,
	}
}

func (s TaskSpec) volumes() (mounts []volume.Mount) {
	for _, v := range s.Volumes {
		// A relative one starts from the agent's directory, which is ours but not the shim's.
		if source, err := filepath.Abs(v.Source); err == nil && v.Source != "" {
			v.Source = source
		}
		mounts = append(mounts, volume.Mount(v))
	}
	return mounts
}

// Resources are the limits that the scheduler gave a task.
type Resources struct {
	CPUShares   int64
	MemoryMB    int64
	MemoryMaxMB int64
	// CPUSet lists the reserved cores, if any.
	CPUSet string
	// CgroupPath is Nomad's cpuset_cgroup.
	CgroupPath string
}

// DNS is the group's dns block.
type DNS struct {
	Servers  []string
	Searches []string
	Options  []string
}

// Handle is what Nomad stores for a started task and returns for recovery.
type Handle struct {
	TaskID  string
	Version int
	State   []byte
}

// Exit is how a process ended. Death by signal n has Code 128+n.
type Exit struct {
	Code      int
	Signal    int
	OOMKilled bool
	// Err is set where the result is not known, which Nomad counts as a failure.
	Err error
}

// TaskStatus describes a task that the driver knows.
type TaskStatus struct {
	ID        string
	Name      string
	StartedAt time.Time
	// Exit is nil, and CompletedAt zero, while the task runs.
	Exit        *Exit
	CompletedAt time.Time
}

// Event is a line for the user in nomad alloc status.
type Event struct {
	TaskID   string
	AllocID  string
	TaskName string
	Time     time.Time
	Message  string
}

// Fingerprint is the driver's health and its node attributes.
type Fingerprint struct {
	Healthy     bool
	Description string
	// Flags and Labels hold the boolean and the text attributes, by full name.
	Flags  map[string]bool
	Labels map[string]string
}

// Usage is one sample of a task's resource use. A nil part was not measured.
type Usage struct {
	Time   time.Time
	CPU    *CPUUsage
	Memory *MemoryUsage
}

// CPUUsage is CPU use since the previous sample, in percent of one core.
type CPUUsage struct {
	Percent       float64
	UserPercent   float64
	SystemPercent float64
	MHz           float64
}

// MemoryUsage is memory use in bytes.
type MemoryUsage struct {
	RSS   uint64
	Cache uint64
	Swap  uint64
	Usage uint64
}

// Session is a command to run inside a task.
type Session = shim.Session

// TerminalSize is a terminal's size in characters.
type TerminalSize = shim.TerminalSize

// RecoverableError marks a failed start that Nomad should try again under the
// job's restart block.
type RecoverableError struct{ Err error }

func (e *RecoverableError) Error() string { return e.Err.Error() }

func (e *RecoverableError) Unwrap() error { return e.Err }
