package mesh

import "time"

// Report is a proxy's answer to a snapshot, or to a request for its counters.
type Report struct {
	// Error is why the proxy has kept its last snapshot.
	Error string `json:"error,omitempty"`
	// Restarts counts the task's earlier proxy processes. Each starts its counters at zero.
	Restarts int `json:"restarts,omitempty"`
	// MaxConnections is the cap that follows from the task's memory.
	MaxConnections int `json:"max_connections"`

	Inbound Counters `json:"inbound"`
	Exposed Counters `json:"exposed"`
	// Upstreams is keyed by Destination.String.
	Upstreams map[string]Counters `json:"upstreams,omitempty"`
}

// Counters count connections by what became of them, or requests for exposed paths.
type Counters struct {
	Open int64  `json:"open"`
	OK   uint64 `json:"ok"`
	// Denied were turned away by a rule, or closed by a new one.
	Denied uint64 `json:"denied"`
	Failed uint64 `json:"failed"`
	// OverLimit were turned away at a cap on connections.
	OverLimit uint64 `json:"over_limit"`
	// Received is the payload from the mesh, and Sent the payload to it.
	Received uint64 `json:"received_bytes"`
	Sent     uint64 `json:"sent_bytes"`
}

// Status is what an operator sees of a proxy. Its tags are a stored format.
type Status struct {
	// Snapshot has no credentials.
	Snapshot Snapshot `json:"snapshot"`
	// ChangedAt is when the snapshot last changed, and ConfirmedAt when Consul last
	// confirmed its rules.
	ChangedAt   time.Time `json:"changed_at"`
	ConfirmedAt time.Time `json:"confirmed_at,omitzero"`
	// Report is nil unless the proxy has just answered.
	Report *Report `json:"report,omitempty"`
}
