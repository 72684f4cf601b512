// Package state keeps what the plugin must not lose, or take from a task, in
// state_dir: each task's current set, the sets that it and its siblings were
// last told of, and its tokens.
//
//	tasks/<key>/record.json   one record, replaced by rename
//	tasks/<key>/alloc-dir     a link to the allocation's directory
//	tasks/<key>/run-<hash>/   one shim's directory
//
// A record outlives restarts of its task, the plugin and the client. It need
// not outlive the host, so nothing is synced: a damaged record costs one new
// certificate.
package state

import (
	"encoding/json"
	"fmt"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

// formatVersion changes only when an older release could misread a record.
// Added fields keep it, so that a rollback still opens what an upgrade wrote.
const formatVersion = 1

// Record is everything kept for one task of one allocation.
type Record struct {
	Status Status
	// AllocDir is the directory whose removal ends the record.
	AllocDir string
	// BootID names the boot in which the task last started. The first release
	// left it out.
	BootID string

	// ConsulToken and NomadToken are the task's own, never the plugin's.
	ConsulToken string
	NomadToken  string

	// Current is nil until the task has a set.
	Current *identity.Bundle
	// Notified holds, by task name, the set that each program last loaded.
	Notified map[string]*identity.Bundle
}

// String keeps the secrets out of anything that formats a record.
func (r *Record) String() string { return "record of " + r.Status.AllocID + "/" + r.Status.Task }

// Summary is the part of a record that can be read without touching a secret.
type Summary struct {
	Version  int    `json:"version"`
	Status   Status `json:"status"`
	AllocDir string `json:"alloc_dir"`
	BootID   string `json:"boot_id,omitempty"`
}

func (s Summary) checkVersion() error {
	if s.Version != formatVersion {
		return fmt.Errorf("it has format version %d, and this release reads version %d", s.Version, formatVersion)
	}
	return nil
}

type storedRecord struct {
	Summary

	ConsulToken string `json:"consul_token,omitempty"`
	NomadToken  string `json:"nomad_token,omitempty"`

	// Current and Told refer to Sets, since they are mostly the same set.
	Current  identity.Fingerprint                  `json:"current,omitempty"`
	Notified map[string]identity.Fingerprint       `json:"told,omitempty"`
	Bundles  map[identity.Fingerprint]storedBundle `json:"sets,omitempty"`
}

type storedBundle struct {
	Key         string          `json:"key"`
	Chain       string          `json:"chain"`
	TrustDomain string          `json:"trust_domain"`
	Roots       []identity.Root `json:"roots"`
	Requested   *identity.SANs  `json:"requested,omitempty"`
}

func encode(r *Record) ([]byte, error) {
	stored := storedRecord{
		Summary:     Summary{Version: formatVersion, Status: r.Status, AllocDir: r.AllocDir, BootID: r.BootID},
		ConsulToken: r.ConsulToken,
		NomadToken:  r.NomadToken,
		Notified:    map[string]identity.Fingerprint{},
		Bundles:     map[identity.Fingerprint]storedBundle{},
	}
	keep := func(bundle *identity.Bundle) identity.Fingerprint {
		fingerprint := bundle.Fingerprint()
		if _, kept := stored.Bundles[fingerprint]; !kept {
			stored.Bundles[fingerprint] = storedBundle{
				Key:         string(bundle.KeyPEM()),
				Chain:       string(bundle.ChainPEM()),
				TrustDomain: bundle.Roots().TrustDomain(),
				Roots:       bundle.Roots().List(),
				Requested:   bundle.Leaf().Requested,
			}
		}
		return fingerprint
	}
	// Current goes first: a told set with the same files may name an older
	// signing key.
	if r.Current != nil {
		stored.Current = keep(r.Current)
	}
	for name, bundle := range r.Notified {
		stored.Notified[name] = keep(bundle)
	}
	return json.Marshal(stored)
}

func decode(data []byte) (*Record, error) {
	var stored storedRecord
	if err := json.Unmarshal(data, &stored); err != nil {
		return nil, err
	}
	if err := stored.checkVersion(); err != nil {
		return nil, err
	}
	bundles := make(map[identity.Fingerprint]*identity.Bundle, len(stored.Bundles))
	for fingerprint, bundle := range stored.Bundles {
		var err error
		if bundles[fingerprint], err = bundle.assemble(); err != nil {
			return nil, err
		}
	}
	r := &Record{
		Status:      stored.Status,
		AllocDir:    stored.AllocDir,
		BootID:      stored.BootID,
		ConsulToken: stored.ConsulToken,
		NomadToken:  stored.NomadToken,
		Current:     bundles[stored.Current],
		Notified:    map[string]*identity.Bundle{},
	}
	for name, fingerprint := range stored.Notified {
		if bundle := bundles[fingerprint]; bundle != nil {
			r.Notified[name] = bundle
		}
	}
	return r, nil
}

func (s storedBundle) assemble() (*identity.Bundle, error) {
	leaf, err := identity.ParseLeaf([]byte(s.Chain), []byte(s.Key))
	if err != nil {
		return nil, err
	}
	leaf.Requested = s.Requested
	roots, err := identity.NewRoots(s.TrustDomain, s.Roots)
	if err != nil {
		return nil, err
	}
	return identity.Assemble(leaf, roots)
}
