package identity_test

import (
	"bytes"
	"crypto/x509"
	"encoding/hex"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func withNames(names ...string) identity.Spec { return identity.Spec{Service: "web", DNSNames: names} }

func withOptionalName(name string, others ...string) identity.Spec {
	want := withNames(append(others, name)...)
	want.OptionalNames = []string{name}
	return want
}

func TestSetIsReusedOnlyForTheSameRequest(t *testing.T) {
	ca := consultest.NewCA(t)
	withAddress := identity.Spec{Service: "web", IPAddresses: []netip.Addr{netip.MustParseAddr("10.0.0.1")}}
	for name, test := range map[string]struct {
		requested, signed, next identity.Spec
		reused                  bool
	}{
		"the CA added a name":           {web, withNames("cn.consul"), web, true},
		"the CA added an address":       {web, withAddress, web, true},
		"the CA refused a name":         {withOptionalName("own.consul"), web, withOptionalName("own.consul"), true},
		"another order and case":        {withNames("a.x", "b.x"), withNames("b.x", "a.x"), withNames("B.x", "a.x"), true},
		"the job lost a name":           {withNames("a.x"), withNames("a.x"), web, false},
		"the job lost an address":       {withAddress, withAddress, web, false},
		"the job gained a name":         {web, web, withNames("a.x"), false},
		"the job requires the refused":  {withOptionalName("own.consul"), web, withNames("own.consul"), false},
		"the issuer changed to servers": {web, web, withOptionalName("own.consul"), false},
	} {
		bundle, err := identity.Check(ca.Issue(test.signed), ca.Roots(), test.requested, time.Now())
		if err != nil {
			t.Errorf("%s: %v", name, err)
			continue
		}
		// A change of roots reassembles the bundle.
		bundle, err = identity.Assemble(bundle.Leaf(), ca.Roots())
		testkit.Must(t, err)
		if err := bundle.Matches(test.next); (err == nil) != test.reused {
			t.Errorf("%s: Names = %v, want reuse: %t", name, err, test.reused)
		}
	}
}

func TestSetStoredWithoutItsRequestIsReusedForItsExactNames(t *testing.T) {
	ca := consultest.NewCA(t)
	bundle, err := identity.Assemble(ca.Issue(withNames("own.consul", "a.x")), ca.Roots())
	testkit.Must(t, err)
	testkit.Must(t, bundle.Matches(withOptionalName("own.consul", "a.x")))
	if bundle.Matches(withOptionalName("own.consul")) == nil {
		t.Error("reused for a job that lost a name")
	}
}

func subjects(chain []*x509.Certificate) (names []string) {
	for _, cert := range chain {
		names = append(names, cert.Subject.CommonName+" by "+cert.Issuer.CommonName)
	}
	return names
}

func TestChainHasEachIssuerOnceAndInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ca := consultest.NewCA(t)
		ca.MoveToVault()
		unrelated := ca.Issue(web).Chain[1]
		ca.RotateIntermediate()
		ca.SetLeafTTL(30 * 24 * time.Hour)
		issued := ca.Issue(web)
		leaf, intermediate, crossSigned, root := issued.Chain[0], issued.Chain[1], issued.Chain[3], ca.Roots().Active()

		wantChain := func(name string, given []*x509.Certificate, want ...*x509.Certificate) {
			bundle, err := identity.Check(identity.Leaf{Key: issued.Key, Chain: given}, ca.Roots(), web, time.Now())
			testkit.Must(t, err)
			if got := bundle.Leaf().Chain; !slices.EqualFunc(got, want, (*x509.Certificate).Equal) {
				t.Errorf("%s: the chain is %q, want %q", name, subjects(got), subjects(want))
			}
		}
		for name, given := range map[string][]*x509.Certificate{
			"repeated":             issued.Chain,
			"cross-signed first":   {leaf, crossSigned, intermediate},
			"another intermediate": {leaf, unrelated, crossSigned, intermediate},
			"the root itself":      {leaf, intermediate, root, crossSigned},
		} {
			wantChain(name, given, leaf, intermediate, crossSigned)
		}
		time.Sleep(time.Until(crossSigned.NotAfter))
		wantChain("expired", issued.Chain, leaf, intermediate)
	})
}

// A stored chain that changed on opening would be written and reloaded.
func TestStoredChainIsLeftAsItIs(t *testing.T) {
	ca := consultest.NewCA(t)
	ca.MoveToVault()
	leaf := ca.Issue(web)
	stored, err := identity.Assemble(leaf, ca.Roots())
	testkit.Must(t, err)
	if !bytes.Equal(stored.ChainPEM(), identity.EncodeCertificates(leaf.Chain...)) {
		t.Error("Reopen changed the chain")
	}
	ordered, err := identity.Check(leaf, ca.Roots(), web, time.Now())
	testkit.Must(t, err)
	if verdict := identity.Decide(stored, ordered, identity.Evidence{RootsConfirmed: true}, time.Now()); verdict != identity.Keep {
		t.Errorf("the same leaf with its chain in order has verdict %d, want Keep", verdict)
	}
}

func fromActiveKey(t *testing.T, leaf identity.Leaf, roots *identity.Roots) bool {
	t.Helper()
	bundle, err := identity.Assemble(leaf, roots)
	testkit.Must(t, err)
	return bundle.FromActiveKey()
}

func TestVaultsLeafIsFromTheActiveKeyThoughConsulNamesTheRoot(t *testing.T) {
	ca := consultest.NewCA(t)
	builtIn := ca.Issue(web)
	ca.MoveToVault()
	first, snapshot := ca.Issue(web), ca.Snapshot()
	if !fromActiveKey(t, first, ca.Roots()) || fromActiveKey(t, builtIn, ca.Roots()) {
		t.Error("after the move, Vault's leaf and only that should be from the active key")
	}
	ca.MoveToVault()
	second := ca.Issue(web)
	if !fromActiveKey(t, second, ca.Roots()) || fromActiveKey(t, first, ca.Roots()) {
		t.Error("after a rotation, the new leaf and only that should be from the active key")
	}
	ca.Restore(snapshot)
	ca.Rotate(true)
	crossSigned := ca.Issue(web)
	ca.Restore(snapshot)
	if fromActiveKey(t, second, ca.Roots()) || fromActiveKey(t, crossSigned, ca.Roots()) {
		t.Error("after a restore, a leaf under a withdrawn root counts as from the active key")
	}
}

func TestVaultIntermediateIsActiveUnlessConsulNamesANewerOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ca := consultest.NewCA(t)
		ca.MoveToVault()
		older := ca.Issue(web)
		time.Sleep(time.Hour)
		ca.RotateIntermediate()
		newer := ca.Issue(web)

		naming := func(signer *x509.Certificate) *identity.Roots {
			roots, err := identity.NewRoots(ca.Roots().TrustDomain(), []identity.Root{{
				PEM: string(identity.EncodeCertificates(ca.Roots().Active())), Active: true,
				SigningKeyID:  hex.EncodeToString(signer.SubjectKeyId),
				Intermediates: []string{string(identity.EncodeCertificates(signer))},
			}})
			testkit.Must(t, err)
			return roots
		}
		if !fromActiveKey(t, newer, naming(older.Chain[1])) {
			t.Error("an intermediate that Consul has not listed yet is not active")
		}
		if fromActiveKey(t, older, naming(newer.Chain[1])) {
			t.Error("an intermediate that Consul has replaced is active")
		}
	})
}

func TestRootWithItsIssuersCountsAsOne(t *testing.T) {
	ca := consultest.NewCA(t)
	ca.RotateToExternalRoot(true)
	roots := ca.Roots()
	stored, err := identity.NewRoots(roots.TrustDomain(), roots.List())
	testkit.Must(t, err)
	if roots.Count() != 2 || stored.Count() != 2 || len(roots.Certificates()) != 3 || !stored.Equal(roots) {
		t.Errorf("%d roots, %d once stored, and %d certificates; want 2, 2 and 3", roots.Count(), stored.Count(), len(roots.Certificates()))
	}

	// The first release stored each certificate as a root.
	var flat []identity.Root
	for _, cert := range roots.Certificates() {
		flat = append(flat, identity.Root{
			PEM: string(identity.EncodeCertificates(cert)), Active: cert.Equal(roots.Active()), SigningKeyID: hex.EncodeToString(cert.SubjectKeyId),
		})
	}
	stored, err = identity.NewRoots(roots.TrustDomain(), flat)
	testkit.Must(t, err)
	if !stored.Equal(roots) || !bytes.Equal(stored.PEM(), roots.PEM()) {
		t.Error("roots that the first release stored differ from Consul's")
	}
}
