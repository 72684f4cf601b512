package probe

import (
	"crypto/x509"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

// Report is the outcome of a probe. It goes over the control socket, and is the output
// of probe -json, so its tags are a public format.
type Report struct {
	// As is the caller's SPIFFE ID, if it has one.
	As      string   `json:"as,omitempty"`
	Results []Result `json:"results"`
	// Notes say what was not checked, or does not fail a call by itself.
	Notes []string `json:"notes,omitempty"`
}

// OK reports whether every call would succeed.
func (r Report) OK() bool {
	return !slices.ContainsFunc(r.Results, func(result Result) bool { return result.Cause != OK })
}

// Result is about one address, or about a service that has none.
type Result struct {
	Address netip.AddrPort `json:"address,omitzero"`
	// Service is as in a proxy's routes, such as "canary.api@dc1". It is empty for an address.
	Service string `json:"service,omitempty"`
	Cause   Cause  `json:"cause"`
	Problem string `json:"problem,omitempty"`
	Fix     string `json:"fix,omitempty"`
	// Intention is the one that applies to the caller, if any does.
	Intention string  `json:"intention,omitempty"`
	Served    *Served `json:"served,omitempty"`
}

// Cause is why a call fails.
type Cause string

// The values of Cause, in the order in which a call meets them.
const (
	OK                 Cause = "ok"
	NoInstance         Cause = "no_instance"
	Unreachable        Cause = "unreachable"
	NotTLS             Cause = "not_tls"
	HandshakeFailed    Cause = "handshake_failed"
	OtherTrustDomain   Cause = "other_trust_domain"
	Expired            Cause = "expired"
	Untrusted          Cause = "untrusted"
	WrongIdentity      Cause = "wrong_identity"
	WrongName          Cause = "wrong_name"
	CertificateRefused Cause = "certificate_refused"
	Denied             Cause = "denied"
	Closed             Cause = "closed"
)

// verdict is a cause, with its words.
type verdict struct {
	cause        Cause
	problem, fix string
}

var passed = verdict{cause: OK}

func because(cause Cause, format string, args ...any) verdict {
	return verdict{cause: cause, problem: fmt.Sprintf(format, args...)}
}

func (v verdict) withFix(format string, args ...any) verdict {
	v.fix = fmt.Sprintf(format, args...)
	return v
}

func (r *Result) set(v verdict) { r.Cause, r.Problem, r.Fix = v.cause, v.problem, v.fix }

// Served describes a server's leaf. Whoever runs the server chose its text.
type Served struct {
	SPIFFEID string `json:"spiffe_id,omitempty"`
	// Names holds its DNS names, and then its addresses.
	Names     []string  `json:"names,omitempty"`
	Serial    string    `json:"serial"`
	SignedBy  string    `json:"signed_by"`
	NotBefore time.Time `json:"not_before"`
	NotAfter  time.Time `json:"not_after"`
}

// maxNames is how many of a certificate's names are shown.
const maxNames = 20

func describe(cert *x509.Certificate) *Served {
	served := &Served{Serial: identity.Serial(cert), SignedBy: short(cert.Issuer.CommonName), NotBefore: cert.NotBefore, NotAfter: cert.NotAfter}
	if len(cert.URIs) > 0 {
		served.SPIFFEID = short(cert.URIs[0].String())
	}
	for _, name := range cert.DNSNames[:min(len(cert.DNSNames), maxNames)] {
		served.Names = append(served.Names, short(name))
	}
	for _, ip := range cert.IPAddresses[:min(len(cert.IPAddresses), maxNames)] {
		served.Names = append(served.Names, ip.String())
	}
	return served
}

func short(text string) string { return fmt.Sprintf("%.300s", text) }
