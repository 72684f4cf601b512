package config

import (
	"fmt"
	"net/netip"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

const (
	maxServiceName = 128
	maxDNSName     = 253
	maxDNSLabel    = 63
)

// The placeholders of an allow rule.
const (
	JobPlaceholder     = "{job}"
	ServicePlaceholder = "{service}"
	OwnPlaceholder     = "{own}"
)

// madeOf reports whether text holds only ASCII letters, digits and the extras.
func madeOf(text, extras string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool {
		alphanumeric := 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9'
		return !alphanumeric && !strings.ContainsRune(extras, r)
	})
}

// CheckServiceName refuses a name that is not safe in a URL and a SPIFFE ID.
// Consul itself signs nearly anything, "*" included.
func CheckServiceName(name string) error {
	if name == "" || len(name) > maxServiceName || !madeOf(name, "-_.") || !madeOf(name[:1], "_") {
		return errfix.With(fmt.Errorf("%.64q is not a service name", name),
			fmt.Sprintf(`use up to %d letters, digits, "-", "_" and ".", not starting with "-" or "."`, maxServiceName))
	}
	return nil
}

func parseServiceName(text string) (string, error) { return text, CheckServiceName(text) }

// ParseDNSName checks a host name and returns it in lower case, without a
// final dot.
func ParseDNSName(text string) (string, error) {
	name := strings.TrimSuffix(text, ".")
	if _, err := netip.ParseAddr(name); err == nil {
		return "", errfix.With(fmt.Errorf("%.64q is an IP address, not a DNS name", text), "addresses go in ip_addresses")
	}
	if strings.Contains(name, "*") {
		return "", errfix.With(fmt.Errorf("%.64q is a wildcard, which no job may have", text), "list each name")
	}
	labels := strings.Split(name, ".")
	// Some clients read a name that ends in digits, such as 127.1, as an address.
	valid := len(name) <= maxDNSName && strings.Trim(labels[len(labels)-1], "0123456789") != ""
	for _, label := range labels {
		valid = valid && isLabel(label)
	}
	if !valid {
		return "", errfix.With(fmt.Errorf("%.64q is not a DNS name", text),
			`write one such as "web.example.com", in ASCII (xn-- form), with no scheme or port`)
	}
	return strings.ToLower(name), nil
}

func isLabel(text string) bool {
	return text != "" && len(text) <= maxDNSLabel && madeOf(text, "-_") && strings.Trim(text, "-") == text
}

// IsLowerLabel reports whether text can stand in a DNS name as one label, with
// no other spelling that gives the same name.
func IsLowerLabel(text string) bool { return isLabel(text) && text == strings.ToLower(text) }

func parseIPAddress(text string) (netip.Addr, error) {
	address, err := netip.ParseAddr(strings.Trim(text, "[]"))
	if err != nil || address.Zone() != "" {
		return address, errfix.With(fmt.Errorf("%.64q is not an IP address", text),
			`write one such as "10.0.0.5" or "fd00::5", with no port, mask or zone`)
	}
	if address = address.Unmap(); address.IsUnspecified() || address.IsMulticast() {
		return address, errfix.With(fmt.Errorf("%.64q is not the address of one host", text), "write the address that clients dial")
	}
	return address, nil
}

func parseIPRange(text string) (netip.Prefix, error) {
	if address, err := parseIPAddress(text); err == nil {
		return netip.PrefixFrom(address, address.BitLen()), nil
	}
	prefix, err := netip.ParsePrefix(text)
	if err != nil || prefix.Addr().Is4In6() {
		return prefix, errfix.With(fmt.Errorf("%.64q is not a range of addresses", text), `write one such as "10.0.0.0/8" or "fd00::/64", or "{own}"`)
	}
	if prefix != prefix.Masked() {
		return prefix, errfix.With(fmt.Errorf("%q could mean a network or one host", text),
			fmt.Sprintf("write %q or %q", prefix.Masked(), prefix.Addr()))
	}
	return prefix, nil
}

// parseScopePattern reads a rule's namespace or job.
func parseScopePattern(text string) (string, error) {
	if strings.Contains(text, JobPlaceholder) || strings.Contains(text, ServicePlaceholder) {
		return "", errfix.With(fmt.Errorf("%.64q holds a placeholder, which only services and dns_names take", text),
			`write a name, or "*" for any`)
	}
	return text, nil
}

// withoutPlaceholder guards a rule's users and paths. Whoever submits a job chooses
// its ID and its service, and so would choose those too.
func withoutPlaceholder[T any](parse func(string) (T, error)) func(string) (T, error) {
	return func(text string) (none T, _ error) {
		if strings.Contains(text, JobPlaceholder) || strings.Contains(text, ServicePlaceholder) || strings.Contains(text, OwnPlaceholder) {
			return none, errfix.With(fmt.Errorf("%.256q holds a placeholder, which users and unveil do not take", text), "write a rule for each job")
		}
		return parse(text)
	}
}

func parseServicePattern(text string) (string, error) {
	if CheckServiceName(strings.NewReplacer("*", "x", JobPlaceholder, "x").Replace(text)) != nil {
		return "", errfix.With(fmt.Errorf("%.64q can match no service", text),
			fmt.Sprintf(`write one name for each entry, which may hold "*" and %s`, JobPlaceholder))
	}
	return text, nil
}

func parseDNSPattern(text string) (string, error) {
	sample := strings.NewReplacer("*", "x", JobPlaceholder, "x", ServicePlaceholder, "x").Replace(text)
	if _, err := ParseDNSName(sample); err != nil {
		return "", errfix.With(fmt.Errorf("%.64q can match no DNS name", text),
			fmt.Sprintf(`write one name for each entry, which may hold "*", %s and %s`, JobPlaceholder, ServicePlaceholder))
	}
	return strings.ToLower(strings.TrimSuffix(text, ".")), nil
}

func parseUser(text string) (string, error) {
	if !isAccountName(text) {
		return "", errfix.With(fmt.Errorf("%.64q is not a user", text), "list each one by name")
	}
	return text, nil
}

func parseOwner(text string) (string, error) {
	user, group, hasGroup := strings.Cut(text, ":")
	if !isAccountName(user) || hasGroup && !isAccountName(group) {
		return "", errfix.With(fmt.Errorf("%.64q is not user[:group]", text), `write names or numbers, such as "postgres" or "999:999"`)
	}
	return text, nil
}

func isAccountName(text string) bool {
	return text != "" && text[0] != '-' && madeOf(text, "-_.@$")
}

// parseTaskName refuses what could not be a task's directory in the allocation's.
func parseTaskName(text string) (string, error) {
	if text == "." || text == ".." || text == "alloc" || len(text) > 255 || strings.ContainsAny(text, `/\`) {
		return "", errfix.With(fmt.Errorf("%.64q cannot be a task's name", text), "name another task of the same group")
	}
	return text, nil
}
