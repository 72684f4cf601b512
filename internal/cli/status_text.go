package cli

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

const none = "-"

func printTable(w io.Writer, certs []certificate, now time.Time) error {
	if len(certs) == 0 {
		_, err := fmt.Fprintln(w, "No certificates on this node.")
		return err
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	printRow(table, "Alloc", "Namespace", "Job", "Task", "Service", "State", "Expires", "Notified Expires", "Renews")
	for _, cert := range certs {
		printRow(table, shortID(cert.AllocID), cert.Namespace, cert.JobID, cert.Task, cert.Service, cert.State.marked(),
			relative(cert.NotAfter, now), relative(cert.NotifiedNotAfter, now), relative(cert.nextRenewal(), now))
	}
	// Errors are too long for a column.
	separator := "\n"
	for _, cert := range certs {
		if problem := cert.problem(now); problem != "" {
			fmt.Fprintf(table, "%s%s\n", separator, printable.Line(fmt.Sprintf("%s %s: %s", shortID(cert.AllocID), cert.Task, problem)))
			separator = ""
		}
	}
	return table.Flush()
}

func printRow(table io.Writer, cells ...string) {
	for i, cell := range cells {
		cells[i] = cmp.Or(printable.Line(cell), none)
	}
	fmt.Fprintln(table, strings.Join(cells, "\t"))
}

func printDetails(w io.Writer, certs []certificate, now time.Time) error {
	table := tabwriter.NewWriter(w, 0, 0, 1, ' ', 0)
	field := func(name, value string) { printRow(table, name, "= "+cmp.Or(value, none)) }
	for i, cert := range certs {
		if i > 0 {
			fmt.Fprintln(table)
		}
		names := slices.Clone(cert.DNSNames)
		for _, address := range cert.IPAddresses {
			names = append(names, address.String())
		}
		field("Task", cert.Task)
		field("State", cert.State.marked())
		field("Allocation", cert.AllocID)
		field("Namespace", cert.Namespace)
		field("Job", cert.JobID)
		field("Group", cert.Group)
		field("Service", cert.Service)
		field("Identity", cert.SPIFFEID)
		field("Other Names", strings.Join(names, ", "))
		field("Serial", cert.Serial)
		field("Issuer", string(cert.Issuer))
		field("Signed By", cert.SignedBy)
		field("Expires", absolute(cert.NotAfter, now))
		field("Notified Expires", absolute(cert.NotifiedNotAfter, now))
		field("Next Renewal", absolute(cert.nextRenewal(), now))
		field("Last Renewal", absolute(cert.LastRenewal, now))
		field("Last Reload", absolute(cert.LastReload, now))
		for _, program := range cert.Programs {
			if program.ReloadMode != "" {
				field("Pending Reload", fmt.Sprintf("%s of %s, due %s", program.ReloadMode, program.Task, absolute(program.ReloadDue, now)))
			}
			if program.Check != "" {
				field("Reload Check", describeCheck(program, now))
			}
		}
		field("Renewals", counts(cert.Renewals))
		field("Reloads", counts(cert.Reloads))
		field("Signal Kills", strconv.FormatUint(cert.SignalKills, 10))
		field("Last Error At", absolute(cert.LastErrorAt, now))
		field("Last Error", cert.LastError)
		if cert.Proxy != nil {
			printProxy(table, newProxyJSON(*cert.Proxy), now)
		}
	}
	return table.Flush()
}

// marked is in capitals where an operator should look.
func (s certState) marked() string {
	if s.needsAttention() {
		return strings.ToUpper(string(s))
	}
	return string(s)
}

func (c certificate) nextRenewal() time.Time {
	if c.Stopped || c.State == stateOrphaned {
		return time.Time{}
	}
	return c.NextRenewal
}

// problem says what is wrong or waiting now. An error that has passed is left to the
// allocation's own view.
func (c certificate) problem(now time.Time) string {
	var parts []string
	switch {
	case c.State == stateOrphaned:
		parts = append(parts, "its process runs, but Nomad has not handed it to the plugin, so nothing renews its certificate; "+
			"if Nomad shows the task as dead, the process ends when Nomad collects the allocation")
	case c.State == stateExpired && now.Before(c.NotAfter):
		parts = append(parts, "the files are valid, but the certificate that the task last loaded has expired")
	case c.State == stateExpired:
		parts = append(parts, "the certificate expired "+relative(c.NotAfter, now))
	case c.State == stateOverdue:
		parts = append(parts, "its renewal was due "+relative(c.NextRenewal, now)+"; check that the Nomad client is running")
	}
	if c.LastError != "" && !c.Stopped && (c.Failing || c.State == stateExpired || c.State == stateStarting) {
		parts = append(parts, fmt.Sprintf("last error, %s: %s", relative(c.LastErrorAt, now), c.LastError))
	}
	if c.SignalKills > 0 && !c.Stopped {
		parts = append(parts, fmt.Sprintf(`its reload signal has killed the program (signal kills: %d); set change_mode = "restart", or a change_signal that it handles`, c.SignalKills))
	}
	for _, program := range c.Programs {
		if program.ReloadMode != "" {
			parts = append(parts, fmt.Sprintf("a reload of %s by %s is waiting, due %s", program.Task, program.ReloadMode, relative(program.ReloadDue, now)))
		}
	}
	return strings.Join(parts, "; ")
}

func describeCheck(program state.Program, now time.Time) string {
	text := fmt.Sprintf("%s: %s", program.Task, program.Check)
	if program.ServedSerial != "" {
		text += fmt.Sprintf(", serves serial %s, expiry %s", program.ServedSerial, relative(program.ServedNotAfter, now))
	}
	return text
}

func counts(c state.Counts) string { return fmt.Sprintf("%d ok, %d failed", c.OK, c.Failed) }

func absolute(t, now time.Time) string {
	if t.IsZero() {
		return none
	}
	return fmt.Sprintf("%s (%s)", t.Local().Format(time.RFC3339), relative(t, now))
}

// relative gives t in its two largest units, as "in 2d23h" or "5m10s ago".
func relative(t, now time.Time) string {
	if t.IsZero() {
		return none
	}
	const day = 24 * time.Hour
	var span string
	switch d := t.Sub(now).Abs(); {
	case d >= day:
		span = fmt.Sprintf("%dd%dh", d/day, d%day/time.Hour)
	case d >= time.Hour:
		span = fmt.Sprintf("%dh%dm", d/time.Hour, d%time.Hour/time.Minute)
	default:
		span = d.Truncate(time.Second).String()
	}
	if t.After(now) {
		return "in " + span
	}
	return span + " ago"
}
