package policy

import (
	"fmt"
	"net/netip"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

// refusal collects what a job asked for and no rule grants.
type refusal struct {
	job       nomad.Task
	service   string
	names     []string
	addresses []netip.Addr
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
		ranges = append(ranges, netip.PrefixFrom(address, address.BitLen()).String())
	}
	add("address", "ip_ranges", addresses, ranges)
	if len(wanted) == 0 {
		return nil
	}

	what := strings.Join(wanted, " or ")
	if !isKnown(r.job) {
		return fmt.Errorf("no allow rule can grant %s: this Nomad does not tell drivers a task's job and namespace; "+
			"upgrade the client to Nomad 1.6 or later", what)
	}
	// An operator pastes the rule, so a job must not be able to widen it.
	if strings.ContainsAny(r.job.Namespace+submittedID(r.job), "*{") {
		return fmt.Errorf(`no allow rule grants this job %s, and none can name it alone, since its ID holds "*" or "{"; rename the job`, what)
	}
	return fmt.Errorf("no allow rule grants this job %s; add to the plugin's config: allow { namespace = %q job = %q %s }",
		what, r.job.Namespace, submittedID(r.job), strings.Join(grants, " "))
}
