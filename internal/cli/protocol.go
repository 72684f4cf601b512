package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol/plan"
)

const (
	consulVariables = "\n\nConsul is found by CONSUL_HTTP_ADDR, CONSUL_HTTP_TOKEN and its other usual variables."
	bothVariables   = consulVariables + "\nNomad, which is asked who uses a gateway, by NOMAD_ADDR and NOMAD_TOKEN."

	applyUsage  = "carry out the plan; without this nothing is written"
	backupUsage = "save the backup as this new `file` (default: a dated name in this directory)"
)

func runProtocol(ctx context.Context, c *console, args []string) error {
	const about = `Consul refuses to change a service's protocol while another config entry depends
on it, and refuses to change that entry first. These commands find the way out.`
	return dispatch(ctx, c, "protocol", about, []command{
		{"explain", "Show a service's protocol and every entry that pins it", runProtocolExplain},
		{"set", "Plan or carry out a switch to another protocol", runProtocolSet},
		{"prune", "Delete ingress gateway entries that nothing uses", runProtocolPrune},
		{"restore", "Put back what a backup holds", runProtocolRestore},
	}, args)
}

func runProtocolExplain(ctx context.Context, c *console, args []string) error {
	f := c.newFlags("protocol explain", "SERVICE", `
Shows the service's protocol, the entry that sets it, and every entry that pins
it. For a gateway it says whether an instance or a Nomad job still uses it.`+bothVariables)
	operands, err := f.parse(args, 1, 1)
	if err != nil {
		return err
	}
	if err := checkNames(f, operands); err != nil {
		return err
	}
	s, err := openMesh(ctx, c)
	if err != nil {
		return err
	}
	s.warnOfUnknown(ctx, operands)

	explanation := plan.Explain(s.mesh, operands[0])
	var usage plan.Usage
	if explanation.HasGateways() {
		usage = meshprotocol.NewSurveyor(s.consul, os.Getenv).Survey(ctx)
	}
	for _, doubt := range usage.Incomplete {
		c.warnf("%s", doubt)
	}
	next := protocolCommand("set", nil, []string{operands[0], "PROTOCOL"})
	return s.print(fmt.Sprintf("%s\nTo see the way to another protocol, run:\n  %s\n", explanation.Text(usage), next))
}

func runProtocolSet(ctx context.Context, c *console, args []string) error {
	f := c.newFlags("protocol set", "[-apply] [-backup FILE] [-intentions allow|deny] SERVICE... PROTOCOL", `
Prints the writes that switch the services to tcp, http, http2 or grpc, what
cannot be put back, and which traffic is interrupted. With -apply it saves a
backup and makes those writes, rolling back if one fails.`+bothVariables)
	apply := f.Bool("apply", false, applyUsage)
	backup := f.String("backup", "", backupUsage)
	var request plan.Switch
	f.Func("intentions", "on the way to tcp, replace L7 intentions with this `action`: allow or deny", func(value string) (err error) {
		request.Intentions, err = plan.ParseAction(value)
		return err
	})
	operands, err := f.parse(args, 2, unlimited)
	if err != nil {
		return err
	}
	request.Services = operands[:len(operands)-1]
	if request.Protocol, err = plan.ParseProtocol(operands[len(operands)-1]); err != nil {
		return f.usagef("%v as the last argument", err)
	}
	if err := checkNames(f, request.Services); err != nil {
		return err
	}
	s, err := openMesh(ctx, c)
	if err != nil {
		return err
	}
	s.warnOfUnknown(ctx, request.Services)

	p, err := plan.Set(s.mesh, request)
	if incomplete, ok := errors.AsType[*plan.IncompleteError](err); ok {
		request.Services = slices.Concat(request.Services, incomplete.Services)
		if incomplete.NeedsIntentions {
			request.Intentions = plan.Deny
		}
		return fmt.Errorf("%w\nTo see that plan, run:\n  %s", err, setCommand(request))
	}
	if err != nil {
		return err
	}
	if slices.ContainsFunc(p.Steps, func(step plan.Step) bool { return step.Entry().Kind == plan.Ingress }) {
		usage := meshprotocol.NewSurveyor(s.consul, os.Getenv).Survey(ctx)
		p.Warnings = append(p.Warnings, usage.Advise(p.Steps)...)
	}
	return s.run(ctx, p, runOptions{apply: *apply, backup: *backup, command: setCommand(request)})
}

func setCommand(request plan.Switch) string {
	var options []string
	if request.Intentions != "" {
		options = []string{"-intentions", string(request.Intentions)}
	}
	return protocolCommand("set", options, append(slices.Clone(request.Services), string(request.Protocol)))
}

func runProtocolPrune(ctx context.Context, c *console, args []string) error {
	f := c.newFlags("protocol prune", "[-apply] [-backup FILE] [NAME...]", `
Nomad never deletes the ingress-gateway entry of a job that has stopped. This
finds the entries with no registered gateway and no live job in any namespace.
If that cannot be established, it deletes only the entries that you name.`+bothVariables)
	apply := f.Bool("apply", false, applyUsage)
	backup := f.String("backup", "", backupUsage)
	names, err := f.parse(args, 0, unlimited)
	if err != nil {
		return err
	}
	if err := checkNames(f, names); err != nil {
		return err
	}
	s, err := openMesh(ctx, c)
	if err != nil {
		return err
	}
	surveyor := meshprotocol.NewSurveyor(s.consul, os.Getenv)
	p, err := plan.Prune(s.mesh, surveyor.Survey(ctx), names)
	if err != nil {
		return err
	}
	return s.run(ctx, p, runOptions{
		apply: *apply, backup: *backup, command: protocolCommand("prune", nil, names),
		check: surveyor.StillUnused(len(names) > 0),
	})
}

func runProtocolRestore(ctx context.Context, c *console, args []string) error {
	f := c.newFlags("protocol restore", "[-apply] [-backup FILE] FILE", `
Prints the writes that put back the entries in a backup, whether the command
that saved it finished or was cut short. With -apply it saves a backup of the
present entries and makes those writes.`+consulVariables)
	apply := f.Bool("apply", false, applyUsage)
	backup := f.String("backup", "", "save the present entries as this new `file` (default: a dated name in this directory)")
	operands, err := f.parse(args, 1, 1)
	if err != nil {
		return err
	}
	saved, err := meshprotocol.LoadBackup(operands[0])
	if err != nil {
		return err
	}
	s, err := openMesh(ctx, c)
	if err != nil {
		return err
	}
	trustDomain, err := s.consul.TrustDomain(ctx)
	if err != nil {
		return err
	}
	if err := saved.CheckCluster(trustDomain); err != nil {
		return err
	}
	p, err := plan.Restore(s.mesh, saved.Entries)
	if err != nil {
		return err
	}
	if saved.Command != "" && saved.Created != "" {
		origin := fmt.Sprintf("The backup was saved at %s, before: %s", saved.Created, saved.Command)
		p.Summary = slices.Insert(p.Summary, 0, origin)
	}
	return s.run(ctx, p, runOptions{apply: *apply, backup: *backup, command: protocolCommand("restore", nil, operands)})
}

// checkNames is more lenient than a job's service key, since these names are in
// Consul already.
func checkNames(f *flags, names []string) error {
	for _, name := range names {
		if name == "" || name == "." || name == ".." || strings.ContainsAny(name, "*/,") || strings.TrimSpace(name) != name {
			return f.usagef("%q is not a name in Consul; give each name in full, as an argument of its own", name)
		}
	}
	return nil
}
