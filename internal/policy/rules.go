package policy

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
)

// jobRules are the allow rules that match one job.
type jobRules struct {
	rules []config.Rule
	// jobID is what {job} stands for.
	jobID string
	// own is what {own} stands for.
	own []netip.Addr
}

// isKnown is false under Nomad 1.4 and 1.5, where no rule can match.
func isKnown(job nomad.Task) bool { return job.Namespace != "" && job.JobID != "" }

func rulesFor(all []config.Rule, job nomad.Task) jobRules {
	matching := jobRules{jobID: SubmittedID(job), own: job.Addresses}
	if !isKnown(job) {
		return matching
	}
	for _, rule := range all {
		if match(rule.Namespace, job.Namespace, nil) && (match(rule.Job, job.JobID, nil) || match(rule.Job, matching.jobID, nil)) {
			matching.rules = append(matching.rules, rule)
		}
	}
	return matching
}

func (r jobRules) grantService(service string) bool {
	return slices.ContainsFunc(r.rules, func(rule config.Rule) bool { return r.lists(rule, service) })
}

func (r jobRules) lists(rule config.Rule, service string) bool {
	values := strings.NewReplacer(config.JobPlaceholder, r.jobID)
	return slices.ContainsFunc(rule.Services, func(pattern string) bool { return match(pattern, service, values) })
}

func (r jobRules) grantName(name, service string) bool {
	return slices.ContainsFunc(r.rules, func(rule config.Rule) bool {
		if needsExactRule(name) {
			return slices.Contains(rule.DNSNames, name)
		}
		// In a rule that lists services, {service} stands only for those.
		serviceLabel := asLabel(service)
		if len(rule.Services) > 0 && !r.lists(rule, service) {
			serviceLabel = noLabel
		}
		values := strings.NewReplacer(config.JobPlaceholder, asLabel(r.jobID), config.ServicePlaceholder, serviceLabel)
		return slices.ContainsFunc(rule.DNSNames, func(pattern string) bool { return match(pattern, name, values) })
	})
}

// noLabel occurs in no DNS name, so a pattern that holds it matches none.
const noLabel = "\x00"

// asLabel keeps a placeholder to one label that only this value can spell. A
// job "db.prod" or "DB" would otherwise reach names that belong to others.
func asLabel(value string) string {
	if !config.IsLowerLabel(value) {
		return noLabel
	}
	return value
}

func (r jobRules) grantAddress(address netip.Addr) bool {
	return slices.ContainsFunc(r.rules, func(rule config.Rule) bool {
		return rule.OwnAddresses && slices.Contains(r.own, address) ||
			slices.ContainsFunc(rule.IPRanges, func(prefix netip.Prefix) bool { return prefix.Contains(address) })
	})
}

// match reports whether text fits a pattern in which "*" is any run of
// characters. Placeholders are filled in after the pattern is split, so a "*"
// in a value is only itself.
func match(pattern, text string, values *strings.Replacer) bool {
	parts := strings.Split(pattern, "*")
	for i, part := range parts {
		if values != nil && strings.Contains(part, "{") {
			parts[i] = values.Replace(part)
		}
	}
	last := len(parts) - 1
	if last == 0 {
		return text == parts[0]
	}
	text, ok := strings.CutPrefix(text, parts[0])
	for _, part := range parts[1:last] {
		if !ok {
			return false
		}
		_, text, ok = strings.Cut(text, part)
	}
	return ok && strings.HasSuffix(text, parts[last])
}
