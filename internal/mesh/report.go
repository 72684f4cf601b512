package mesh

import (
	"strconv"
	"time"
)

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
	// Requests is nil until the listener has had one in HTTP.
	Requests *Requests `json:"requests,omitempty"`
}

// DurationBounds are the upper bounds of Requests.Durations, in seconds.
func DurationBounds() [12]float64 {
	return [...]float64{0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60}
}

// Requests counts a listener's HTTP requests.
type Requests struct {
	Open int64 `json:"open"`
	// Classes counts those that have ended, from 1xx to 5xx.
	Classes [5]uint64 `json:"classes"`
	// The proxy itself answered or cut these, which are also among the Classes.
	Denied    uint64 `json:"denied"`
	Failed    uint64 `json:"failed"`
	OverLimit uint64 `json:"over_limit"`

	Retries   uint64 `json:"retries"`
	Ejections uint64 `json:"ejections"`
	// Durations counts each request once, under the first bound that it is within.
	Durations [12]uint64 `json:"durations"`
	Seconds   float64    `json:"seconds"`
}

// ClassName returns the name of an index into Requests.Classes.
func ClassName(index int) string { return strconv.Itoa(index+1) + "xx" }

// Ended returns the sum of the classes.
func (r Requests) Ended() (all uint64) {
	for _, n := range r.Classes {
		all += n
	}
	return all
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
