package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

// refusal collects what a job asked for and no rule grants.
type refusal struct {
	job       nomad.Task
	service   string
	names     []string
	addresses []netip.Addr
	paths     []sandbox.Unveil
}

// err returns nil if nothing is missing, and otherwise an error that ends in
// the rule that would grant it all. Nomad shows an event on one line, and the
// agent's configuration accepts the rule in that form.
func (r refusal) err() error {
	var wanted, grants []string
	add := func(noun, key string, asked, granted []string) {
		if len(asked) > 0 {
			wanted = append(wanted, noun+" "+printable.Quoted(asked))
			grants = append(grants, fmt.Sprintf("%s = [%s]", key, printable.Quoted(granted)))
		}
	}
	if r.service != "" {
		add("service", "services", []string{r.service}, []string{r.service})
	}
	add("DNS name", "dns_names", r.names, r.names)
	var addresses, ranges []string
	for _, address := range r.addresses {
		addresses = append(addresses, address.String())
		if slices.Contains(r.job.Addresses, address) {
			ranges = append(ranges, config.OwnPlaceholder)
		} else {
			ranges = append(ranges, netip.PrefixFrom(address, address.BitLen()).String())
		}
	}
	add("address", "ip_ranges", addresses, slices.Compact(ranges))
	var paths []string
	for _, path := range r.paths {
		paths = append(paths, path.String())
	}
	add("unveil", "unveil", paths, paths)
	if len(wanted) == 0 {
		return nil
	}

	what := strings.Join(wanted, " or ")
	var forAll string
	if len(paths) > 0 {
		forAll = "use unveil_paths or unveil_by_task, which apply to every job, or "
	}
	rule, canName := ruleFor(r.job, grants...)
	switch {
	case !isKnown(r.job):
		return fmt.Errorf("no allow rule can grant %s: this Nomad does not tell drivers a task's job and namespace; "+
			"%supgrade the client to Nomad 1.6 or later", what, forAll)
	case !canName:
		return fmt.Errorf(`no allow rule grants this job %s, and none can name it alone, since its ID holds "*" or "{"; %srename the job`, what, forAll)
	default:
		return fmt.Errorf("no allow rule grants this job %s; %sadd to the plugin's config: %s", what, forAll, rule)
	}
}

// ruleFor returns the rule that gives grants to this job alone, if there can be
// one. An operator pastes it, so a job must not be able to widen it.
func ruleFor(job nomad.Task, grants ...string) (rule string, ok bool) {
	if !isKnown(job) || strings.ContainsAny(job.Namespace+SubmittedID(job), "*{") {
		return "", false
	}
	return fmt.Sprintf("allow { namespace = %q job = %q %s }", job.Namespace, SubmittedID(job), strings.Join(grants, " ")), true
}
