package protocol

import (
	"io/fs"
	"os"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
)

// ProxyArgument follows the program's name on a proxy's command line.
const ProxyArgument = "proxy"

// The descriptors with which a proxy starts.
const (
	// ProxyLinkFD is the socket on which it hears from the shim. Nothing travels back,
	// so a proxy that has been taken over cannot feed the shim, which is root.
	ProxyLinkFD = 3 + iota
	ProxyTaskDirFD
	ProxySharedDirFD
)

// Listener is a socket that the shim holds for the proxy.
type Listener struct {
	Address address.Address `json:"address"`
	// Mode is for a Unix socket.
	Mode fs.FileMode `json:"mode,omitempty"`
	// Upstream marks one that stays open until the program has exited.
	Upstream bool `json:"upstream,omitempty"`
}

// ProxyConfig is what a proxy should serve.
type ProxyConfig struct {
	Listeners []Listener
	// Snapshot travels as a descriptor, and the shim never reads it: it holds a key.
	Snapshot *os.File `json:"-"`
}

// ProxyOperation is what a shim asks of its proxy.
type ProxyOperation string

// The operations, with the descriptors that each brings.
const (
	// ProxyStart is the first message. Under cgroup v2 it brings the task's memory.current
	// and memory.stat.
	ProxyStart ProxyOperation = "start"
	// ProxyListen brings a listener, which is served from the next ProxyApply on.
	ProxyListen ProxyOperation = "listen"
	// ProxyApply brings a snapshot, and a socket for the report.
	ProxyApply ProxyOperation = "apply"
	// ProxyReport brings a socket for the report.
	ProxyReport ProxyOperation = "report"
	// ProxyDrain has the proxy stop accepting, and exit with its last connection.
	ProxyDrain ProxyOperation = "drain"
)

// ProxyMessage goes from a shim to its proxy. Both are the same build, so it is not
// part of the versioned protocol.
type ProxyMessage struct {
	Operation ProxyOperation
	// Files is how many descriptors come with it.
	Files int

	// User is whom the proxy must become, if anyone.
	User *ProxyUser `json:",omitempty"`
	// Memory is how many bytes it may use, of the task's TaskMemory.
	Memory, TaskMemory int64 `json:",omitempty"`
	Restarts           int   `json:",omitempty"`

	Address address.Address `json:",omitzero"`
}

// ProxyUser is a user and its groups.
type ProxyUser struct {
	UID, GID uint32
	Groups   []uint32
}
