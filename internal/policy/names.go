package policy

import (
	"fmt"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
)

// ownNames returns the names under which Consul's DNS lists a service. Only a
// lower-case label has any: "Web" or "v1.web" would take another service's.
func ownNames(service, datacenter, domain string) []string {
	if !config.IsLowerLabel(service) {
		return nil
	}
	return []string{
		service + ".service." + domain,
		service + ".service." + strings.ToLower(datacenter) + "." + domain,
	}
}

// mayBeOwnName reports whether name is among ownNames in some datacenter.
func mayBeOwnName(name, service, domain string) bool {
	rest, ok := strings.CutPrefix(name, service+".service.")
	datacenter, inDomain := strings.CutSuffix(rest, "."+domain)
	return ok && config.IsLowerLabel(service) && (rest == domain || inDomain && config.IsLowerLabel(datacenter))
}

// checkName refuses the names that no rule can grant. Consul's agents may trust
// the mesh's roots when they verify a server, so a certificate with a server's
// name could pose as one. The last two arguments may be empty if not yet known.
func checkName(name, domain, datacenter, trustDomain string) error {
	// The comparisons below hold only for a name in its plain form.
	plain, err := config.ParseDNSName(name)
	if err != nil {
		return err
	}
	if isConsulName(plain, domain, strings.ToLower(datacenter), strings.ToLower(trustDomain)) {
		return fmt.Errorf("the name %q belongs to Consul itself, and no rule can grant it; choose another service or name", name)
	}
	return nil
}

func isConsulName(name, domain, datacenter, trustDomain string) bool {
	if trustDomain != "" && strings.HasSuffix("."+name, "."+trustDomain) {
		return true
	}
	labels := strings.Split(name, ".")
	for i := 0; i+2 < len(labels); i++ {
		first, second, rest := labels[i], labels[i+1], strings.Join(labels[i+2:], ".")
		if first == "consul" && second == "service" {
			return true
		}
		// A service may be called "server", unless a datacenter is called "service".
		if first != "server" || second == "service" && datacenter != "service" {
			continue
		}
		// Any datacenter counts, since federated ones share their roots. So does
		// the usual domain, in case the plugin's setting is not the agents'.
		if rest == domain || rest == "consul" || strings.HasPrefix(rest, "peering.") {
			return true
		}
	}
	return false
}

// needsExactRule reports whether name is one by which agents know each other,
// so that a broad pattern should not grant it by accident.
func needsExactRule(name string) bool {
	labels := strings.Split(name, ".")
	nomadAgent := len(labels) >= 3 && labels[len(labels)-1] == "nomad" && (labels[0] == "server" || labels[0] == "client")
	return nomadAgent || name == "localhost"
}
