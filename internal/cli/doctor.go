package cli

import (
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/doctor"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

const doctorHelp = `Checks whether this node can run leaf tasks, and names the fix for what fails.
It changes nothing, and takes 15 seconds at most. Exits 1 if a check fails.

Run it as the Nomad client's user, usually root. While the plugin is down, give
it the client's CONSUL_* and NOMAD_* variables, since the plugin inherits those.`

const defaultNomadConfig = "/etc/nomad.d"

func runDoctor(ctx context.Context, c *console, args []string) error {
	f := c.newFlags("doctor", "[-config PATH]", doctorHelp)
	paths := f.list("config", "The Nomad client's configuration, a file or a directory. Repeat it as for\nnomad agent. The default `path` is "+defaultNomadConfig)
	if _, err := f.parse(args, 0, 0); err != nil {
		return err
	}
	if *paths == nil {
		*paths = []string{defaultNomadConfig}
	}
	results := doctor.Run(ctx, *paths, doctor.ThisHost())
	if ctx.Err() != nil {
		return fmt.Errorf("interrupted: %w", context.Cause(ctx))
	}
	if printResults(c.stdout, results) {
		return errReported
	}
	return nil
}

func printResults(w io.Writer, results []doctor.Result) (failed bool) {
	const line = "%-4s  %-14s  %s\n"
	named := map[doctor.Outcome][]string{}
	for _, r := range results {
		fmt.Fprintf(w, line, r.Outcome, r.Check, printable.Line(r.Detail))
		if r.Fix != "" {
			fmt.Fprintf(w, line, "", "", "Fix: "+printable.Line(r.Fix))
		}
		for _, hcl := range r.Block {
			fmt.Fprintf(w, line, "", "", printable.Line(hcl))
		}
		named[r.Outcome] = append(named[r.Outcome], r.Check)
	}
	summary := "Nothing failed."
	if failures := named[doctor.Fail]; len(failures) > 0 {
		failed, summary = true, "Failed: "+strings.Join(failures, ", ")+"."
	}
	if warnings := named[doctor.Warn]; len(warnings) > 0 {
		summary += " Warnings: " + strings.Join(warnings, ", ") + "."
	}
	fmt.Fprintf(w, "\n%s\n", summary)
	return failed
}
