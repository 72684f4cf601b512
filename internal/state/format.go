// Package state keeps in state_dir what the plugin must not lose, or trust a task
// with: each task's current bundle, the bundles that its subscribers have loaded,
// and its tokens.
//
//	tasks/<key>/record.json   the record, replaced by rename
//	tasks/<key>/status.json   a status that is newer than the one in the record
//	tasks/<key>/proxy.json    the last snapshot of the task's proxy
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

// Contents is everything that is kept for one task of one allocation.
type Contents struct {
	Summary

	Tokens Tokens
	// Current is nil until the task has a bundle.
	Current *identity.Bundle
	// Notified holds the bundle that each subscriber's program last loaded.
	Notified map[string]*identity.Bundle
}

// Tokens are the task's own, never the plugin's.
type Tokens struct {
	Consul string `json:"consul_token,omitempty"`
	Nomad  string `json:"nomad_token,omitempty"`
}

// String keeps the secrets out of anything that formats a record.
func (c Contents) String() string { return "record of " + c.Status.AllocID + "/" + c.Status.Task }

// Summary is the part of a record that holds no secret.
type Summary struct {
	Version int `json:"version"`
	// Revision is new each time that recordFile is written. statusFile counts only
	// if it has the same one, which it does not after a release without it has run.
	Revision string `json:"revision,omitempty"`
	Status   Status `json:"status"`
	// AllocDir is the directory whose removal ends the record.
	AllocDir string `json:"alloc_dir"`
	// BootID names the boot in which the task last started, if it is known.
	BootID string `json:"boot_id,omitempty"`
}

func (s Summary) checkVersion() error {
	if s.Version != formatVersion {
		return fmt.Errorf("it has format version %d, and this release reads version %d", s.Version, formatVersion)
	}
	return nil
}

type storedRecord struct {
	Summary
	Tokens

	// Current and Notified refer to Bundles, since they are mostly the same bundle.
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

func encode(r *Contents) ([]byte, error) {
	stored := storedRecord{
		Summary: r.Summary, Tokens: r.Tokens,
		Notified: map[string]identity.Fingerprint{}, Bundles: map[identity.Fingerprint]storedBundle{},
	}
	stored.Version = formatVersion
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
	// Current goes first: another bundle with the same files may name an older
	// signing key.
	if r.Current != nil {
		stored.Current = keep(r.Current)
	}
	for name, bundle := range r.Notified {
		stored.Notified[name] = keep(bundle)
	}
	return json.Marshal(stored)
}

func decode(data []byte) (*Contents, error) {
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
	r := &Contents{Summary: stored.Summary, Tokens: stored.Tokens, Current: bundles[stored.Current], Notified: map[string]*identity.Bundle{}}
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
