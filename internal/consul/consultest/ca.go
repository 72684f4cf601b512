// Package consultest is a fake Consul for tests: a real CA in memory, and over
// it an agent and servers whose faults can be switched on. It stands in for
// faults and releases that cannot be run, never for behaviour that can.
package consultest

import (
	"crypto"
	"crypto/x509"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

// Datacenter is the datacenter of every fake.
const Datacenter = "dc1"

// CA signs as Consul's built-in CA does. It uses no network and reads only
// time.Now, so it works under testing/synctest. It is safe for concurrent use.
type CA struct {
	t testing.TB

	mu      sync.Mutex
	state   Snapshot
	changed chan struct{} // closed and replaced when the roots change
	review  func(*x509.CertificateRequest) error
}

// Snapshot is everything that a Consul snapshot holds about the CA.
type Snapshot struct {
	trustDomain string
	roots       []authority // the last is active
	leafTTL     time.Duration
	serial      int64
	raftIndex   uint64
	rootsIndex  uint64
}

// NewCA returns a CA with one root, whose leaves last 72 hours.
func NewCA(t testing.TB) *CA {
	ca := &CA{t: t, changed: make(chan struct{})}
	ca.state.leafTTL = 72 * time.Hour
	ca.Rebuild()
	return ca
}

// Roots returns the roots as Consul lists them now.
func (ca *CA) Roots() *identity.Roots {
	state := ca.Snapshot()
	roots, err := identity.NewRoots(state.trustDomain, state.listRoots())
	ca.must(err)
	return roots
}

func (s Snapshot) listRoots() []identity.Root {
	listed := make([]identity.Root, len(s.roots))
	for i, root := range s.roots {
		listed[i] = identity.Root{
			PEM:          string(identity.EncodeCertificates(append([]*x509.Certificate{root.cert}, root.issuers...)...)),
			Active:       i == len(s.roots)-1,
			SigningKeyID: colonHex(root.signer.SubjectKeyId),
		}
		if root.vault {
			listed[i].SigningKeyID = colonHex(root.cert.SubjectKeyId)
		}
		for _, cert := range root.chain {
			listed[i].Intermediates = append(listed[i].Intermediates, string(identity.EncodeCertificates(cert)))
		}
	}
	return listed
}

// Issue makes a key and signs it under the active root.
func (ca *CA) Issue(want identity.Spec) identity.Leaf {
	key, err := want.KeyType.Generate()
	ca.must(err)
	chain, _ := ca.sign(key.Public(), want, 0)
	return identity.Leaf{Key: key, Chain: chain}
}

// Bundle returns a new checked bundle for a service.
func (ca *CA) Bundle(service string) *identity.Bundle {
	want := identity.Spec{Service: service}
	bundle, err := identity.Check(ca.Issue(want), ca.Roots(), want, time.Now())
	ca.must(err)
	return bundle
}

// SetLeafTTL sets the lifetime of later leaves. As in Consul, it counts from a
// minute before the signing.
func (ca *CA) SetLeafTTL(ttl time.Duration) {
	ca.mu.Lock()
	defer ca.mu.Unlock()
	ca.state.leafTTL = ttl
}

// Rotate makes a new root active and keeps the old ones listed. With crossSign,
// later chains end in the new root as signed by the previous one, for 7 days.
func (ca *CA) Rotate(crossSign bool) {
	ca.changeRoots(func(s *Snapshot) {
		root := ca.newRoot(s)
		if crossSign {
			root.chain = append(root.chain, ca.crossSign(s, root, s.active()))
		}
		s.roots = append(s.roots, root)
	})
}

// RotateIntermediate has a new intermediate sign under the same root, as with
// Vault and in secondary datacenters.
func (ca *CA) RotateIntermediate() {
	ca.changeRoots(func(s *Snapshot) {
		s.roots[len(s.roots)-1] = ca.withNewIntermediate(s, s.active())
	})
}

// PruneOldRoots drops every root but the active one.
func (ca *CA) PruneOldRoots() {
	ca.changeRoots(func(s *Snapshot) { s.roots = []authority{s.active()} })
}

// Snapshot saves the CA's state.
func (ca *CA) Snapshot() Snapshot {
	ca.mu.Lock()
	defer ca.mu.Unlock()
	return ca.state
}

// Restore goes back to a snapshot: the roots and their index fall back, and
// serials are used again.
func (ca *CA) Restore(snapshot Snapshot) {
	ca.mu.Lock()
	defer ca.mu.Unlock()
	snapshot.raftIndex = max(snapshot.raftIndex, ca.state.raftIndex) + 1
	ca.state = snapshot
	ca.wakeWatches()
}

// Rebuild starts over as a new cluster would, with another trust domain and
// with serials and indexes from the beginning.
func (ca *CA) Rebuild() {
	ca.changeRoots(func(s *Snapshot) {
		*s = Snapshot{trustDomain: newTrustDomain(), leafTTL: s.leafTTL, serial: 6, raftIndex: 8}
		s.roots = []authority{ca.newRoot(s)}
	})
}

func (ca *CA) changeRoots(change func(*Snapshot)) {
	ca.mu.Lock()
	defer ca.mu.Unlock()
	ca.state.roots = slices.Clone(ca.state.roots) // snapshots share the old slice
	change(&ca.state)
	ca.state.raftIndex++
	ca.state.rootsIndex = ca.state.raftIndex
	ca.wakeWatches()
}

func (ca *CA) wakeWatches() {
	close(ca.changed)
	ca.changed = make(chan struct{})
}

// watch returns the state, and a channel that is closed when its roots change.
func (ca *CA) watch() (Snapshot, <-chan struct{}) {
	ca.mu.Lock()
	defer ca.mu.Unlock()
	return ca.state, ca.changed
}

func (s Snapshot) active() authority { return s.roots[len(s.roots)-1] }

func (ca *CA) newKey() crypto.Signer {
	key, err := identity.EC256.Generate()
	ca.must(err)
	return key
}

// must panics as well as failing the test, since it may run on any goroutine.
func (ca *CA) must(err error) {
	if err != nil {
		ca.t.Errorf("fake CA: %v", err)
		panic(err)
	}
}

func colonHex(data []byte) string {
	return strings.ReplaceAll(fmt.Sprintf("% x", data), " ", ":")
}

func newTrustDomain() string {
	id := hex.EncodeToString(randomBytes(16))
	return fmt.Sprintf("%s-%s-%s-%s-%s.consul", id[:8], id[8:12], id[12:16], id[16:20], id[20:])
}
