package consulserver

import (
	"crypto/x509"
	"errors"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/issuertest"
)

const ownName = "web.service.consul"

func startWithNames(required ...string) issuer.Request {
	request := issuertest.Start("web")
	request.Spec.DNSNames, request.Spec.OptionalNames = slices.Concat(required, []string{ownName}), []string{ownName}
	return request
}

func TestRequestSuitsAWSPrivateCA(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options issuer.Options) {
		addServers(a, 1)
		a.CA.SetReview(consultest.AWSPrivateCA)
		issuertest.MustIssue(t, newSigner(options), a, issuertest.Start("web"))
	})
}

func TestNameThatTheCAAddsIsAccepted(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options issuer.Options) {
		addServers(a, 1)
		a.SetFaults(consultest.Faults{Leaf: consultest.ExtraName})
		if got := issuertest.MustIssue(t, newSigner(options), a, issuertest.Start("web")).Certificate().DNSNames; len(got) != 1 {
			t.Errorf("the names are %q, want the one that the CA added", got)
		}
	})
}

func TestOnlyAutomaticNamesAreGivenUp(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options issuer.Options) {
		addServers(a, 2)
		a.CA.SetReview(consultest.VaultRole("allowed.example"))
		c := newSigner(options)
		for _, required := range [][]string{nil, {"allowed.example"}} {
			bundle := issuertest.MustIssue(t, c, a, startWithNames(required...))
			if got := bundle.Certificate().DNSNames; !slices.Equal(got, required) || !slices.Equal(bundle.MissingNames(), []string{ownName}) {
				t.Errorf("the names are %q and %q are missing, want %q and %q", got, bundle.MissingNames(), required, ownName)
			}
		}

		_, err := c.Issue(t.Context(), startWithNames("refused.example"))
		if options.Consul.Transport == config.TransportGRPC {
			issuertest.WantError(t, err, "log of Consul's leader") // gRPC does not say why
		} else if issuertest.WantError(t, err, "refused.example", "remove it from dns_names"); !issuer.IsRefused(err) {
			t.Errorf("%v is not permanent", err)
		}
		if got := c.Servers(); len(got) != 2 {
			t.Errorf("the CA's refusal cost a server its place: %v", got)
		}
	})
}

func TestNameThatIsNoHostNameIsGivenUpFirstAndOnlyIfRefused(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options issuer.Options) {
		addServers(a, 1)
		both := []string{ownName, "web.service.dc_1.consul"}
		c, request := newSigner(options), issuertest.Start("web")
		request.Spec.DNSNames, request.Spec.OptionalNames = both, both
		for _, allowed := range [][]string{both, both[:1], nil} {
			a.CA.SetReview(consultest.VaultRole(allowed...))
			if got := issuertest.MustIssue(t, c, a, request).Certificate().DNSNames; !slices.Equal(got, allowed) {
				t.Errorf("the names are %q, want %q", got, allowed)
			}
		}
	})
}

func TestBriefOutageOfTheCACostsNoName(t *testing.T) {
	overEachTransport(t, func(t *testing.T, a *consultest.Agent, options issuer.Options) {
		addServers(a, 1)
		var requests atomic.Int32
		a.CA.SetReview(func(*x509.CertificateRequest) error {
			if requests.Add(1) == 1 {
				return errors.New("error issuing cert: Vault is sealed")
			}
			return nil
		})
		if missing := issuertest.MustIssue(t, newSigner(options), a, startWithNames()).MissingNames(); len(missing) > 0 {
			t.Errorf("the certificate lacks %q", missing)
		}
	})
}
