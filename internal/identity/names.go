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

// Fallbacks returns what to ask for, in order, if the CA refuses s. The first to
// go are optional names such as my_api.service.consul, which Consul's DNS serves
// but Vault refuses, since they are not host names.
func (s Spec) Fallbacks() []Spec {
	var fallbacks []Spec
	invalid := slices.DeleteFunc(slices.Clone(s.OptionalNames), func(name string) bool { return !strings.Contains(name, "_") })
	if len(invalid) > 0 {
		s = s.withoutNames(invalid)
		fallbacks = append(fallbacks, s)
	}
	if len(s.OptionalNames) > 0 {
		fallbacks = append(fallbacks, s.withoutNames(s.OptionalNames))
	}
	return fallbacks
}

func (s Spec) withoutNames(names []string) Spec {
	s.DNSNames, s.OptionalNames = without(s.DNSNames, names), without(s.OptionalNames, names)
	return s
}

// Covers returns an error unless the certificate has the wanted service, key
// type, addresses and required names. It may have more: Vault, for one, adds the
// common name to the DNS names.
func (b *Bundle) Covers(want Spec) error {
	if b.id.Service != want.Service {
		return fmt.Errorf("the certificate names service %q, not %q", b.id.Service, want.Service)
	}
	got, required := b.sans(), sortedSANs(without(want.DNSNames, want.OptionalNames), want.IPAddresses)
	if missing := without(required.DNSNames, got.DNSNames); len(missing) > 0 {
		return fmt.Errorf("the certificate lacks the DNS names %q", missing)
	}
	if missing := without(required.IPAddresses, got.IPAddresses); len(missing) > 0 {
		return fmt.Errorf("the certificate lacks the IP addresses %v", missing)
	}
	if got := keyTypeOf(b.Certificate().PublicKey); want.KeyType != "" && got != want.KeyType {
		return fmt.Errorf("the key is of type %s, not %s", got, want.KeyType)
	}
	return nil
}

// Matches returns an error unless the bundle covers want and was requested with the
// same names and addresses. It compares requests, not certificates, so a name
// that the CA added or refused does not prevent reuse, while one that the job
// no longer has does.
func (b *Bundle) Matches(want Spec) error {
	if err := b.Covers(want); err != nil {
		return err
	}
	requested, wanted := b.requested(), sortedSANs(want.DNSNames, want.IPAddresses)
	if !slices.Equal(requested.DNSNames, wanted.DNSNames) {
		return fmt.Errorf("the certificate was requested with the DNS names %q, not %q", requested.DNSNames, wanted.DNSNames)
	}
	if !slices.Equal(requested.IPAddresses, wanted.IPAddresses) {
		return fmt.Errorf("the certificate was requested with the IP addresses %v, not %v", requested.IPAddresses, wanted.IPAddresses)
	}
	return nil
}

// MissingNames returns the optional names that the certificate lacks.
func (b *Bundle) MissingNames() []string { return without(b.requested().DNSNames, b.sans().DNSNames) }

func (b *Bundle) sans() SANs { return sortedSANs(b.Certificate().DNSNames, b.IPAddresses()) }

func (b *Bundle) requested() SANs {
	if b.leaf.Requested == nil {
		return b.sans()
	}
	return *b.leaf.Requested
}

func without[T comparable](items, unwanted []T) []T {
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return slices.Contains(unwanted, item) })
}
