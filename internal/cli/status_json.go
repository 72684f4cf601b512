package cli

import (
	"net/netip"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/control"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
)

// statusJSON is the output of status -json. Users' scripts read it, so its keys
// stay whatever happens to the stored format.
type statusJSON struct {
	PluginRunning bool `json:"plugin_running"`
	// Health is nil unless the running plugin has reported it.
	Health       *control.Health   `json:"health,omitempty"`
	Certificates []certificateJSON `json:"certificates"`
}

type certificateJSON struct {
	State       certState    `json:"state"`
	Namespace   string       `json:"namespace"`
	JobID       string       `json:"job_id"`
	Group       string       `json:"group"`
	Task        string       `json:"task"`
	AllocID     string       `json:"alloc_id"`
	Service     string       `json:"service"`
	Issuer      string       `json:"issuer"`
	SPIFFEID    string       `json:"spiffe_id"`
	DNSNames    []string     `json:"dns_names,omitempty"`
	IPAddresses []netip.Addr `json:"ip_addresses,omitempty"`
	Serial      string       `json:"serial"`
	SignedBy    string       `json:"signed_by"`

	NotAfter         time.Time `json:"not_after,omitzero"`
	NotifiedNotAfter time.Time `json:"told_not_after,omitzero"`
	NextRenewal      time.Time `json:"next_renewal,omitzero"`
	LastRenewal      time.Time `json:"last_renewal,omitzero"`
	LastReload       time.Time `json:"last_reload,omitzero"`
	LastError        string    `json:"last_error,omitempty"`
	LastErrorAt      time.Time `json:"last_error_at,omitzero"`

	Failing     bool       `json:"failing,omitempty"`
	Stopped     bool       `json:"stopped,omitempty"`
	Renewals    countsJSON `json:"renewals"`
	Reloads     countsJSON `json:"reloads"`
	SignalKills uint64     `json:"signal_kills,omitempty"`

	PendingReloads []pendingReloadJSON `json:"pending_reloads,omitempty"`
	ReloadChecks   []reloadCheckJSON   `json:"reload_checks,omitempty"`
	Proxy          *proxyJSON          `json:"proxy,omitempty"`
}

type pendingReloadJSON struct {
	Task string    `json:"task"`
	Mode string    `json:"mode"`
	Due  time.Time `json:"due"`
}

type reloadCheckJSON struct {
	Task     string    `json:"task"`
	Result   string    `json:"result"`
	Serial   string    `json:"serial,omitempty"`
	NotAfter time.Time `json:"not_after,omitzero"`
}

func (c *certificateJSON) addProgram(p state.Program) {
	if p.ReloadMode != "" {
		c.PendingReloads = append(c.PendingReloads, pendingReloadJSON{p.Task, string(p.ReloadMode), p.ReloadDue})
	}
	if p.Check != "" {
		c.ReloadChecks = append(c.ReloadChecks, reloadCheckJSON{p.Task, string(p.Check), p.ServedSerial, p.ServedNotAfter})
	}
}

type countsJSON struct {
	OK     uint64 `json:"ok"`
	Failed uint64 `json:"failed"`
}

func newStatusJSON(node nodeView, certs []certificate) statusJSON {
	out := statusJSON{PluginRunning: node.pluginErr == nil, Certificates: make([]certificateJSON, len(certs))}
	if node.plugin.Report != nil {
		out.Health = &node.plugin.Report.Health
	}
	for i, c := range certs {
		out.Certificates[i] = certificateJSON{
			State: c.State, Namespace: c.Namespace, JobID: c.JobID, Group: c.Group, Task: c.Task, AllocID: c.AllocID,
			Service: c.Service, Issuer: string(c.Issuer), SPIFFEID: c.SPIFFEID, DNSNames: c.DNSNames, IPAddresses: c.IPAddresses,
			Serial: c.Serial, SignedBy: c.SignedBy, NotAfter: c.NotAfter, NotifiedNotAfter: c.NotifiedNotAfter,
			NextRenewal: c.NextRenewal, LastRenewal: c.LastRenewal, LastReload: c.LastReload, LastError: c.LastError, LastErrorAt: c.LastErrorAt,
			Failing: c.Failing, Stopped: c.Stopped, Renewals: countsJSON(c.Renewals), Reloads: countsJSON(c.Reloads), SignalKills: c.SignalKills,
		}
		for _, program := range c.Programs {
			out.Certificates[i].addProgram(program)
		}
		if c.Proxy != nil {
			out.Certificates[i].Proxy = new(newProxyJSON(*c.Proxy))
		}
	}
	return out
}
