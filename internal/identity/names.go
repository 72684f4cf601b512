package identity

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// SANs are the DNS names and addresses of a request or a certificate, sorted.
type SANs struct {
	DNSNames    []string     `json:"dns_names,omitempty"`
	IPAddresses []netip.Addr `json:"ip_addresses,omitempty"`
}

func sortedSANs(names []string, addresses []netip.Addr) SANs {
	var sans SANs
	for _, name := range names {
		sans.DNSNames = append(sans.DNSNames, strings.ToLower(name))
	}
	for _, address := range addresses {
		sans.IPAddresses = append(sans.IPAddresses, address.Unmap())
	}
	slices.Sort(sans.DNSNames)
	slices.SortFunc(sans.IPAddresses, netip.Addr.Compare)
	return SANs{slices.Compact(sans.DNSNames), slices.Compact(sans.IPAddresses)}
}

// Fallbacks returns what to ask for, in order, if the CA refuses w. The first to
// go are optional names such as my_api.service.consul, which Consul's DNS serves
// but Vault refuses, since they are not host names.
func (w Spec) Fallbacks() []Spec {
	var fallbacks []Spec
	invalid := slices.DeleteFunc(slices.Clone(w.OptionalNames), func(name string) bool { return !strings.Contains(name, "_") })
	if len(invalid) > 0 {
		w = w.withoutNames(invalid)
		fallbacks = append(fallbacks, w)
	}
	if len(w.OptionalNames) > 0 {
		fallbacks = append(fallbacks, w.withoutNames(w.OptionalNames))
	}
	return fallbacks
}

func (w Spec) withoutNames(names []string) Spec {
	w.DNSNames, w.OptionalNames = without(w.DNSNames, names), without(w.OptionalNames, names)
	return w
}

// Covers returns an error unless the certificate has the wanted service, key
// type, addresses and required names. It may have more: Vault, for one, adds the
// common name to the DNS names.
func (s *Bundle) Covers(want Spec) error {
	if s.id.Service != want.Service {
		return fmt.Errorf("the certificate names service %q, not %q", s.id.Service, want.Service)
	}
	got, required := s.sans(), sortedSANs(without(want.DNSNames, want.OptionalNames), want.IPAddresses)
	if missing := without(required.DNSNames, got.DNSNames); len(missing) > 0 {
		return fmt.Errorf("the certificate lacks the DNS names %q", missing)
	}
	if missing := without(required.IPAddresses, got.IPAddresses); len(missing) > 0 {
		return fmt.Errorf("the certificate lacks the IP addresses %v", missing)
	}
	if got := keyTypeOf(s.Certificate().PublicKey); want.KeyType != "" && got != want.KeyType {
		return fmt.Errorf("the key is of type %s, not %s", got, want.KeyType)
	}
	return nil
}

// Matches returns an error unless the set covers want and was requested with the
// same names and addresses. It compares requests, not certificates, so a name
// that the CA added or refused does not prevent reuse, while one that the job
// no longer has does.
func (s *Bundle) Matches(want Spec) error {
	if err := s.Covers(want); err != nil {
		return err
	}
	requested, wanted := s.requested(), sortedSANs(want.DNSNames, want.IPAddresses)
	if !slices.Equal(requested.DNSNames, wanted.DNSNames) {
		return fmt.Errorf("the certificate was requested with the DNS names %q, not %q", requested.DNSNames, wanted.DNSNames)
	}
	if !slices.Equal(requested.IPAddresses, wanted.IPAddresses) {
		return fmt.Errorf("the certificate was requested with the IP addresses %v, not %v", requested.IPAddresses, wanted.IPAddresses)
	}
	return nil
}

// MissingNames returns the optional names that the certificate lacks.
func (s *Bundle) MissingNames() []string { return without(s.requested().DNSNames, s.sans().DNSNames) }

func (s *Bundle) sans() SANs { return sortedSANs(s.Certificate().DNSNames, s.IPAddresses()) }

func (s *Bundle) requested() SANs {
	if s.leaf.Requested == nil {
		return s.sans()
	}
	return *s.leaf.Requested
}

func without[T comparable](items, unwanted []T) []T {
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return slices.Contains(unwanted, item) })
}
