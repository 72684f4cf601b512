package consultest

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/x509"
	"encoding/pem"
	"net/http"
	"slices"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/pace"
)

// watchLingers is how long the fetch behind a blocking query outlives it.
const watchLingers = 10 * time.Minute

type cacheKey struct{ service, token string }

// cachedLeaf is renewed only by a request, as in Consul 1.9 and later.
type cachedLeaf struct {
	key        crypto.Signer
	chain      []*x509.Certificate
	index      uint64
	rootsIndex uint64
	signedAt   time.Time
	// fetchEnds is when the fetch of the last blocking query gives up.
	fetchEnds time.Time
}

// due misses a restore, whose roots have a lower index, as the real cache does.
func (l *cachedLeaf) due(ca Snapshot) bool {
	cert := l.chain[0]
	return ca.rootsIndex > l.rootsIndex || time.Since(cert.NotBefore) > cert.NotAfter.Sub(cert.NotBefore)*6/10
}

// ForgetLeaves empties the cache, as a restart of the agent does.
func (a *Agent) ForgetLeaves() {
	a.mu.Lock()
	defer a.mu.Unlock()
	clear(a.cache)
}

func (a *Agent) serveLeaf(w http.ResponseWriter, r *http.Request) {
	key := cacheKey{r.PathValue("service"), tokenOf(r)}
	index, timeout := blockingQuery(r)
	if !pace.Sleep(r.Context(), a.holdFor(key, index)) {
		return
	}
	for waited := false; ; {
		_, changed := a.CA.watch()
		leaf, err := a.fetchLeaf(key, index)
		if err != nil {
			writeError(w, err)
			return
		}
		if leaf.index > index || waited {
			if pace.Sleep(r.Context(), time.Until(leaf.signedAt)) {
				a.writeLeaf(w, key.service, leaf)
			}
			return
		}
		select {
		case <-r.Context().Done():
			return
		case <-changed:
		case <-timeout:
			waited = true
		}
	}
}

func (a *Agent) holdFor(key cacheKey, index uint64) time.Duration {
	a.mu.Lock()
	defer a.mu.Unlock()
	if leaf := a.cache[key]; leaf != nil && index == 0 && a.faults.HangAfterWatch {
		return max(time.Until(leaf.fetchEnds), a.faults.LeafDelay)
	}
	return a.faults.LeafDelay
}

// fetchLeaf answers from the cache, unchecked, if the index is below the cached
// leaf's. No index, or the leaf's own, replaces a leaf that is due.
func (a *Agent) fetchLeaf(key cacheKey, index uint64) (cachedLeaf, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	state := a.CA.Snapshot()
	if leaf := a.cache[key]; leaf != nil {
		if index >= leaf.index {
			leaf.fetchEnds = time.Now().Add(watchLingers)
		}
		if (index > 0 && index < leaf.index) || !leaf.due(state) {
			return *leaf, nil
		}
	}
	turn, err := a.admitSigning(key.token, key.service)
	if err != nil {
		return cachedLeaf{}, err
	}
	leaf := &cachedLeaf{key: a.CA.newKey(), rootsIndex: state.rootsIndex, signedAt: turn}
	leaf.chain, leaf.index = a.CA.sign(leaf.key.Public(), identity.Want{Service: key.service}, 0)
	a.cache[key] = leaf
	return *leaf, nil
}

func (a *Agent) writeLeaf(w http.ResponseWriter, service string, leaf cachedLeaf) {
	faults, _ := a.currentFaults()
	if faults.Leaf != "" {
		leaf.chain = a.CA.signSpoiled(leaf.key.Public(), identity.Want{Service: service}, faults.Leaf)
	}
	der, err := x509.MarshalECPrivateKey(leaf.key.(*ecdsa.PrivateKey))
	a.CA.must(err)
	cert := leaf.chain[0]
	writeJSON(w, leaf.index, api.LeafCert{
		SerialNumber:  colonHex(cert.SerialNumber.Bytes()),
		CertPEM:       string(identity.EncodeCertificates(leaf.chain...)),
		PrivateKeyPEM: string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der})),
		Service:       service,
		ServiceURI:    cert.URIs[0].String(),
		ValidAfter:    cert.NotBefore,
		ValidBefore:   cert.NotAfter,
		CreateIndex:   leaf.index,
		ModifyIndex:   leaf.index,
	}, faults.LeafReply)
}

func (ca *CA) signSpoiled(key crypto.PublicKey, want identity.Want, fault LeafFault) []*x509.Certificate {
	var age time.Duration
	switch fault {
	case Expired:
		age = ca.Snapshot().leafTTL
	case WrongKey:
		key = ca.newKey().Public()
	case OtherService:
		want.Service = "not-" + want.Service
	case ExtraName:
		want.DNSNames = append(slices.Clone(want.DNSNames), "unasked.example")
	case ForeignChain:
		foreign := NewCA(ca.t)
		foreign.Restore(ca.Snapshot())
		foreign.Rotate(false)
		ca = foreign
	}
	chain, _ := ca.sign(key, want, age)
	return chain
}
