package consultest

import (
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"net/http"
	"slices"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// serveLeaf checks no token. Only the servers do, when they sign.
func (a *Agent) serveLeaf(w http.ResponseWriter, r *http.Request) {
	ctx := r.Context()
	if a.Release().ignoresHangUp {
		ctx = a.t.Context()
	}
	index, waitTime := blockingQuery(r)
	wanted := refresh{service: r.PathValue("service"), token: tokenOf(r), lasts: waitTime}
	wanted.entry = a.entryFor(wanted.service, wanted.token)
	wanted.revalidate = index == 0 && !a.Release().renewsUnasked
	if !wait.Sleep(ctx, a.holdFor(wanted.entry, index)) {
		return
	}
	switch leaf, err := a.awaitLeaf(ctx, wanted, index); {
	case err != nil:
		writeError(w, err)
	case wait.Sleep(ctx, time.Until(leaf.signedAt)):
		a.writeLeaf(w, wanted.service, *leaf)
	}
}

func (a *Agent) holdFor(entry *cacheEntry, index uint64) time.Duration {
	a.mu.Lock()
	defer a.mu.Unlock()
	if index == 0 && a.faults.HangAfterWatch {
		return max(time.Until(entry.watchedUntil), a.faults.LeafDelay)
	}
	if entry.leaf != nil && index >= entry.leaf.index {
		entry.watchedUntil = time.Now().Add(longestRefresh)
	}
	return a.faults.LeafDelay
}

// awaitLeaf returns the cached leaf once its index is above the given one, or
// the wait is over. Until then it keeps a refresh running.
func (a *Agent) awaitLeaf(ctx context.Context, wanted refresh, index uint64) (*signedLeaf, error) {
	timeout := time.After(wanted.lasts)
	for first := true; ; first = false {
		a.mu.Lock()
		leaf, err := wanted.entry.leaf, wanted.entry.err
		revalidating := first && wanted.revalidate && wanted.entry.refreshed == nil
		switch {
		case leaf != nil && leaf.index > index && !revalidating:
			a.mu.Unlock()
			return leaf, nil
		case err != nil && !first:
			a.mu.Unlock()
			return nil, err
		}
		refreshed := a.startRefresh(wanted)
		a.mu.Unlock()

		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-refreshed:
		case <-timeout:
			if leaf == nil {
				return nil, errors.New("internal error: response type not correct")
			}
			return leaf, nil
		}
	}
}

func (a *Agent) writeLeaf(w http.ResponseWriter, service string, leaf signedLeaf) {
	faults, _ := a.currentFaults()
	if faults.Leaf != "" {
		leaf.chain = a.CA.signSpoiled(leaf.key.Public(), identity.Spec{Service: service}, faults.Leaf)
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

func (ca *CA) signSpoiled(key crypto.PublicKey, want identity.Spec, fault LeafFault) []*x509.Certificate {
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
