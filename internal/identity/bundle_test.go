package identity_test

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

var web = identity.Spec{Service: "web"}

func TestCheckRefusesWithTheReason(t *testing.T) {
	ca := consultest.NewCA(t)
	good, roots := ca.Issue(web), ca.Roots()
	named := identity.Spec{Service: "web", DNSNames: []string{"web.example"}, IPAddresses: []netip.Addr{netip.MustParseAddr("10.0.0.1")}}
	ca.Rotate(false)

	for _, test := range []struct {
		reason string
		leaf   identity.Leaf
		roots  *identity.Roots
		want   identity.Spec
		later  time.Duration
	}{
		{"expired at", good, roots, web, 72 * time.Hour},
		{"check the clocks", good, roots, web, -2 * time.Minute},
		{"does not match", identity.Leaf{Key: ca.Issue(web).Key, Chain: good.Chain}, roots, web, 0},
		{"is missing", identity.Leaf{}, roots, web, 0},
		{"roots is empty", good, nil, web, 0},
		{`service "web", not "Web"`, good, roots, identity.Spec{Service: "Web"}, 0},
		{"does not verify", ca.Issue(web), roots, web, 0},
		{"trust domain", consultest.NewCA(t).Issue(web), roots, web, 0},
		{"DNS names", good, roots, named, 0},
		{"IP addresses", ca.Issue(identity.Spec{Service: "web", DNSNames: named.DNSNames}), ca.Roots(), named, 0},
		{"ec256, not ec384", good, roots, identity.Spec{Service: "web", KeyType: identity.EC384}, 0},
	} {
		_, err := identity.Check(test.leaf, test.roots, test.want, time.Now().Add(test.later))
		if err == nil || !strings.Contains(err.Error(), test.reason) {
			t.Errorf("Check = %v, want an error with %q", err, test.reason)
		}
	}
}

func TestEachKeyTypeIsWrittenAsPKCS8(t *testing.T) {
	ca := consultest.NewCA(t)
	for _, keyType := range []identity.KeyType{identity.EC256, identity.EC384, identity.RSA2048} {
		want := identity.Spec{Service: "web", KeyType: keyType}
		bundle, err := identity.Check(ca.Issue(want), ca.Roots(), want, time.Now())
		if err != nil {
			t.Fatalf("%s: %v", keyType, err)
		}
		block, _ := pem.Decode(bundle.KeyPEM())
		if _, err := x509.ParsePKCS8PrivateKey(block.Bytes); err != nil || block.Type != "PRIVATE KEY" {
			t.Errorf("%s is written as %q: %v", keyType, block.Type, err)
		}
	}
}

func TestConsulsSEC1KeyIsRead(t *testing.T) {
	bundle := consultest.NewCA(t).Bundle("web")
	der, err := x509.MarshalECPrivateKey(bundle.Leaf().Key.(*ecdsa.PrivateKey))
	if err != nil {
		t.Fatal(err)
	}
	leaf, err := identity.ParseLeaf(bundle.ChainPEM(), pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der}))
	if err == nil {
		_, err = identity.Check(leaf, bundle.Roots(), web, time.Now())
	}
	if err != nil {
		t.Error(err)
	}
}

// Consul backdates leaves by a minute, but not roots.
func TestBrandNewRootIsAcceptedByAClockSlightlyBehind(t *testing.T) {
	ca := consultest.NewCA(t)
	if _, err := identity.Check(ca.Issue(web), ca.Roots(), web, time.Now().Add(-30*time.Second)); err != nil {
		t.Error(err)
	}
}

func TestParseCertificates(t *testing.T) {
	one := consultest.NewCA(t).Roots().PEM()
	joined := append(bytes.TrimSpace(bytes.Clone(one)), one...)
	if certs, err := identity.ParseCertificates(joined); len(certs) != 2 {
		t.Errorf("two blocks with no newline between gave %d certificates and %v", len(certs), err)
	}
	for name, text := range map[string][]byte{"empty": nil, "second block cut short": joined[:len(joined)-40]} {
		if _, err := identity.ParseCertificates(text); err == nil {
			t.Errorf("%s: accepted", name)
		}
	}
}

func TestRootsAreComparedByContent(t *testing.T) {
	ca := consultest.NewCA(t)
	ca.Rotate(true)
	roots := ca.Roots()
	listed := roots.List()
	reordered, err := identity.NewRoots(strings.ToUpper(roots.TrustDomain()), []identity.Root{listed[1], listed[0], listed[1]})
	if err != nil || !reordered.Equal(roots) || !bytes.Equal(reordered.PEM(), roots.PEM()) {
		t.Errorf("the same roots in another order differ (%v)", err)
	}
	if ca.RotateIntermediate(); ca.Roots().Equal(roots) {
		t.Error("a new signing key makes no difference")
	}
	if _, err := identity.NewRoots(roots.TrustDomain(), nil); !errors.Is(err, identity.ErrNoRoots) {
		t.Errorf("an empty list gave %v", err)
	}
}

func TestOnlyTheRootBeforeBridgesToANewOneAndForAWeek(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ca := consultest.NewCA(t)
		first := ca.Roots()
		ca.Rotate(true)
		second := ca.Roots()
		ca.Rotate(true)
		third := ca.Roots()
		ca.Rotate(false)

		now := time.Now()
		got := fmt.Sprint(second.BridgedFrom(first, now), third.BridgedFrom(first, now),
			ca.Roots().BridgedFrom(third, now), second.BridgedFrom(first, now.Add(8*24*time.Hour)), first.BridgedFrom(third, now))
		if want := "true false false false true"; got != want {
			t.Errorf("next, two on, not cross-signed, after a week, back again = %s, want %s", got, want)
		}
	})
}

func TestParseID(t *testing.T) {
	for text, valid := range map[string]bool{
		"spiffe://d.consul/ns/default/dc/dc1/svc/web":         true,
		"spiffe://d.consul/ap/part/ns/team/dc/dc1/svc/web":    true,
		"spiffe://d.consul/agent/client/dc/dc1/id/node":       false,
		"spiffe://d.consul/ns/default/dc/dc1/svc/web/svc/api": false,
		"https://d.consul/ns/default/dc/dc1/svc/web":          false,
	} {
		uri, _ := url.Parse(text)
		if id, err := identity.ParseID(uri); (err == nil) != valid || valid && (id.String() != text || id.Service != "web") {
			t.Errorf("ParseID(%s) = %+v, %v", text, id, err)
		}
	}
}
