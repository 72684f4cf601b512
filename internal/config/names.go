package config

import (
	"fmt"
	"net/netip"
	"strings"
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
		return fmt.Errorf(`%.64q is not a service name; use up to %d letters, digits, "-", "_" and ".", starting with a letter or a digit`,
			name, maxServiceName)
	}
	return nil
}

func parseServiceName(text string) (string, error) { return text, CheckServiceName(text) }

// ParseDNSName checks a host name and returns it in lower case, without a
// final dot.
func ParseDNSName(text string) (string, error) {
	name := strings.TrimSuffix(text, ".")
	if _, err := netip.ParseAddr(name); err == nil {
		return "", fmt.Errorf("%.64q is an IP address, not a DNS name; addresses go in ip_addresses", text)
	}
	if strings.Contains(name, "*") {
		return "", fmt.Errorf("%.64q is a wildcard, which no job may have; list each name", text)
	}
	labels := strings.Split(name, ".")
	// Some clients read a name that ends in digits, such as 127.1, as an address.
	valid := len(name) <= maxDNSName && strings.Trim(labels[len(labels)-1], "0123456789") != ""
	for _, label := range labels {
		valid = valid && isLabel(label)
	}
	if !valid {
		return "", fmt.Errorf(`%.64q is not a DNS name; write one such as "web.example.com", in ASCII (xn-- form), with no scheme or port`, text)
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
		return address, fmt.Errorf(`%.64q is not an IP address; write one such as "10.0.0.5" or "fd00::5", with no port, mask or zone`, text)
	}
	if address = address.Unmap(); address.IsUnspecified() || address.IsMulticast() {
		return address, fmt.Errorf("%.64q is not the address of one host; write the address that clients dial", text)
	}
	return address, nil
}

func parseIPRange(text string) (netip.Prefix, error) {
	if address, err := parseIPAddress(text); err == nil {
		return netip.PrefixFrom(address, address.BitLen()), nil
	}
	prefix, err := netip.ParsePrefix(text)
	if err != nil || prefix.Addr().Is4In6() {
		return prefix, fmt.Errorf(`%.64q is not a range of addresses; write one such as "10.0.0.0/8" or "fd00::/64"`, text)
	}
	if prefix != prefix.Masked() {
		return prefix, fmt.Errorf("%q could mean a network or one host; write %q or %q", text, prefix.Masked(), prefix.Addr())
	}
	return prefix, nil
}

// parseScopePattern reads a rule's namespace or job.
func parseScopePattern(text string) (string, error) {
	if strings.Contains(text, JobPlaceholder) || strings.Contains(text, ServicePlaceholder) {
		return "", fmt.Errorf(`%.64q holds a placeholder, which only services and dns_names take; write a name, or "*" for any`, text)
	}
	return text, nil
}

func parseServicePattern(text string) (string, error) {
	if CheckServiceName(strings.NewReplacer("*", "x", JobPlaceholder, "x").Replace(text)) != nil {
		return "", fmt.Errorf(`%.64q can match no service; write one name for each entry, which may hold "*" and %s`, text, JobPlaceholder)
	}
	return text, nil
}

func parseDNSPattern(text string) (string, error) {
	sample := strings.NewReplacer("*", "x", JobPlaceholder, "x", ServicePlaceholder, "x").Replace(text)
	if _, err := ParseDNSName(sample); err != nil {
		return "", fmt.Errorf(`%.64q can match no DNS name; write one name for each entry, which may hold "*", %s and %s`,
			text, JobPlaceholder, ServicePlaceholder)
	}
	return strings.ToLower(strings.TrimSuffix(text, ".")), nil
}

func parseUser(text string) (string, error) {
	if !isAccountName(text) {
		return "", fmt.Errorf("%.64q is not a user; list each one by name or by number", text)
	}
	return text, nil
}

func parseOwner(text string) (string, error) {
	user, group, hasGroup := strings.Cut(text, ":")
	if !isAccountName(user) || hasGroup && !isAccountName(group) {
		return "", fmt.Errorf(`%.64q is not user[:group]; write names or numbers, such as "postgres" or "999:999"`, text)
	}
	return text, nil
}

func isAccountName(text string) bool {
	return text != "" && text[0] != '-' && madeOf(text, "-_.@$")
}

// parseTaskName refuses what could not be a task's directory in the allocation's.
func parseTaskName(text string) (string, error) {
	if text == "." || text == ".." || text == "alloc" || len(text) > 255 || strings.ContainsAny(text, `/\`) {
		return "", fmt.Errorf("%.64q cannot be a task's name; name another task of the same group", text)
	}
	return text, nil
}
