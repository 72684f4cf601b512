package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/control"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/watch"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/node"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/probe"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

const probeHelp = `Makes a TLS handshake with TARGET, shows what is served, and names the cause and
the fix if a call would fail. It sends no data. TARGET is host:port, or
SERVICE[@DATACENTER] for each healthy instance of a service. Exits 1 if any fails.

With -as, the running plugin calls with that task's certificate, from its network,
and checks intentions. That needs root or the Nomad client's user. Without it, no
certificate is presented, and the CONSUL_* variables say where Consul is.`

const (
	rootsTimeout = 5 * time.Second
	probeTimeout = 40 * time.Second
)

// probeJSON is the output of probe -json.
type probeJSON struct {
	Target string `json:"target"`
	OK     bool   `json:"ok"`
	probe.Report
}

func runProbe(ctx context.Context, c *console, args []string) error {
	f := c.newFlags("probe", "[-as ALLOC[/TASK]] [-service NAME] [-json] [-state-dir D] TARGET", probeHelp)
	as := f.name("as", "Call as this `task`: an allocation's ID or the start of it, and /TASK if it has several")
	service := f.name("service", "The `name` of the service whose identity to expect, in place of a host's name")
	asJSON := f.Bool("json", false, "Print JSON")
	stateDir := f.stateDir()
	operands, err := f.parse(args, 1, 1)
	if err != nil {
		return err
	}
	target, err := probe.ParseTarget(operands[0], *service)
	if err != nil {
		return f.usagef("%v", err)
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	var report probe.Report
	if *as == "" {
		report, err = probeFromHere(ctx, target)
	} else {
		report, err = probeAsTask(ctx, c, f, *stateDir, *as, target)
	}
	switch {
	case err != nil:
	case *asJSON:
		err = c.printJSON(probeJSON{Target: operands[0], OK: report.OK(), Report: report})
	default:
		err = printProbe(c.stdout, report, time.Now())
	}
	if err == nil && !report.OK() {
		return errReported
	}
	return err
}

func probeAsTask(ctx context.Context, c *console, f *flags, stateDir, as string, target probe.Target) (probe.Report, error) {
	alloc, task, _ := strings.Cut(as, "/")
	prefix, err := f.allocPrefix(alloc)
	if err != nil {
		return probe.Report{}, err
	}
	tasks, err := runningTasks(ctx, c, stateDir, selection{allocPrefix: prefix, task: task})
	if err != nil {
		return probe.Report{}, err
	}
	if len(tasks) > 1 {
		return probe.Report{}, fmt.Errorf("allocation %s runs the leaf tasks %s; choose one, as in -as %s", shortID(tasks[0].AllocID), taskNames(tasks),
			strconv.Quote(alloc+"/"+tasks[0].Task))
	}
	report, err := control.Probe(ctx, stateDir, tasks[0].ID(), target)
	if errors.Is(err, control.ErrNotRunning) {
		err = fmt.Errorf("%w, and -as needs it: start the Nomad client", err)
	}
	return report, err
}

// probeFromHere can show what an address serves even while Consul is away.
func probeFromHere(ctx context.Context, target probe.Target) (probe.Report, error) {
	agent, err := config.ConsulFromEnv(os.Getenv)
	if err != nil {
		return probe.Report{}, err
	}
	settings := config.Plugin{Issuer: config.IssuerAgent, Consul: config.Consul{Endpoint: agent}}
	limited, cancel := context.WithTimeout(ctx, rootsTimeout)
	defer cancel()
	roots, err := node.NewIssuer(issuer.Options{Plugin: settings}).Roots(limited)
	if err != nil {
		problem, _ := errfix.Split(err)
		if err = errfix.With(errors.New(problem), "set CONSUL_HTTP_ADDR and its TLS variables, or pass -as"); target.Host == "" {
			return probe.Report{}, err
		}
		report, runErr := probe.Run(ctx, probe.Caller{}, target)
		report.Notes = append(report.Notes, "The trust domain and the chain were not checked: "+err.Error())
		return report, runErr
	}
	lookup := watch.NewLookup(settings.Consul, identity.ID{TrustDomain: roots.TrustDomain()}, issuer.Credential{}, "")
	defer lookup.Close()
	return probe.Run(ctx, probe.Caller{Roots: roots, Directory: lookup}, target)
}

func printProbe(w io.Writer, report probe.Report, now time.Time) error {
	table := tabwriter.NewWriter(w, 0, 0, 1, ' ', 0)
	fmt.Fprintln(table, printable.Line("Calling as "+cmp.Or(report.As, "a client with no certificate")))
	field := func(name, value string) {
		if value != "" {
			printRow(table, "  "+name, "= "+value)
		}
	}
	for _, result := range report.Results {
		outcome, subject := "ok", []string{result.Service}
		if result.Cause != probe.OK {
			outcome = "FAIL " + string(result.Cause)
		}
		if result.Address.IsValid() {
			subject = append(subject, result.Address.String())
		}
		fmt.Fprintf(table, "\n%s\n", printable.Line(cmp.Or(strings.TrimSpace(strings.Join(subject, " ")), "The host")+": "+outcome))
		field("Problem", result.Problem)
		field("Fix", result.Fix)
		field("Intention", result.Intention)
		if served := result.Served; served != nil {
			field("Identity", served.SPIFFEID)
			field("Other Names", strings.Join(served.Names, ", "))
			field("Serial", served.Serial)
			field("Signed By", served.SignedBy)
			field("Expires", absolute(served.NotAfter, now))
		}
	}
	for _, note := range report.Notes {
		fmt.Fprintf(table, "\nNote: %s\n", printable.Line(note))
	}
	return table.Flush()
}
