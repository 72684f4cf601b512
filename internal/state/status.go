package state

import (
	"net/netip"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
)

// Status is what a record says of a task's certificate, without a secret. Its tags
// are a stored format. A zero time means that there is none, or none yet.
type Status struct {
	Namespace string `json:"namespace"`
	JobID     string `json:"job_id"`
	Group     string `json:"group"`
	Task      string `json:"task"`
	AllocID   string `json:"alloc_id"`

	Service     string        `json:"service"`
	Issuer      config.Issuer `json:"issuer"`
	SPIFFEID    string        `json:"spiffe_id"`
	DNSNames    []string      `json:"dns_names,omitempty"`
	IPAddresses []netip.Addr  `json:"ip_addresses,omitempty"`
	Serial      string        `json:"serial"`
	// SignedBy is the name of the CA that signed the leaf.
	SignedBy string `json:"signed_by"`

	// NotAfter is the expiry of the bundle on disk, and NotifiedNotAfter that of the
	// one that the program last loaded. With siblings, each is the soonest.
	NotAfter         time.Time `json:"not_after,omitzero"`
	NotifiedNotAfter time.Time `json:"told_not_after,omitzero"`

	NextRenewal time.Time `json:"next_renewal,omitzero"`
	LastRenewal time.Time `json:"last_renewal,omitzero"`
	LastReload  time.Time `json:"last_reload,omitzero"`

	// LastError stays after the failure has ended; Failing says whether it has.
	LastError   string    `json:"last_error,omitempty"`
	LastErrorAt time.Time `json:"last_error_at,omitzero"`
	// Failing means that renewing, writing, reloading or the proxy has been failing for
	// longer than its grace period.
	Failing bool `json:"failing,omitempty"`
	// Stopped means that the task has ended, so nothing renews its bundle. The
	// record stays for a restart until Nomad collects the allocation.
	Stopped bool `json:"stopped,omitempty"`

	Renewals Counts `json:"renewals"`
	Reloads  Counts `json:"reloads"`
	// SignalKills is how often the reload signal killed the program.
	SignalKills uint64 `json:"signal_kills,omitempty"`
	// Programs lists, by name, those with a pending reload or a reload_check.
	Programs []Program `json:"programs,omitempty"`
}

// Program is the task's own, or a sibling's.
type Program struct {
	Task string `json:"task"`
	// ReloadMode and ReloadDue are set while a reload is pending.
	ReloadMode config.ChangeMode `json:"reload_mode,omitempty"`
	ReloadDue  time.Time         `json:"reload_due,omitzero"`
	// Check is empty without a reload_check. The other two describe what it last saw.
	Check          CheckResult `json:"check,omitempty"`
	ServedSerial   string      `json:"served_serial,omitempty"`
	ServedNotAfter time.Time   `json:"served_not_after,omitzero"`
}

// CheckResult is the state of a reload_check.
type CheckResult string

// The values of CheckResult.
const (
	// CheckWaiting is for a program that is not running, or still has time to catch up.
	CheckWaiting    CheckResult = "waiting"
	CheckOK         CheckResult = "ok"
	CheckBehind     CheckResult = "behind"
	CheckUnanswered CheckResult = "unanswered"
)

// Failed reports whether the check makes the task count as failing.
func (c CheckResult) Failed() bool { return c == CheckBehind || c == CheckUnanswered }

// TaskID names one task of one allocation, over all of its restarts.
type TaskID struct {
	AllocID string `json:"alloc_id"`
	Task    string `json:"task"`
}

// ID returns the task that the status is about.
func (s Status) ID() TaskID { return TaskID{s.AllocID, s.Task} }

// Counts are attempts by result.
type Counts struct {
	OK     uint64 `json:"ok"`
	Failed uint64 `json:"failed"`
}
