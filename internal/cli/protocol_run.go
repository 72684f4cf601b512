package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol/plan"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

// rollbackTimeout is longer than the election of a new Consul leader.
const rollbackTimeout = 20 * time.Second

// A meshSession is one protocol command's view of Consul.
type meshSession struct {
	*console
	consul *meshprotocol.Consul
	mesh   plan.Mesh
}

// openMesh reads the config entries, and warns if some may be hidden.
func openMesh(ctx context.Context, c *console) (*meshSession, error) {
	ep, err := config.ConsulFromEnv(os.Getenv)
	if err != nil {
		return nil, err
	}
	consul, err := meshprotocol.Connect(ctx, ep)
	if err != nil {
		return nil, err
	}
	snapshot, err := consul.Read(ctx)
	if err != nil {
		return nil, err
	}
	if hidden := consul.Hidden(ctx, snapshot); hidden != "" {
		c.warnf("%s", hidden)
	}
	return &meshSession{console: c, consul: consul, mesh: snapshot.Mesh}, nil
}

// warnOfUnknown catches a misspelt name, which Consul would take as a new service.
func (s *meshSession) warnOfUnknown(ctx context.Context, services []string) {
	unmentioned := s.mesh.Unmentioned(services)
	if len(unmentioned) == 0 {
		return
	}
	registered, err := s.consul.Registered(ctx)
	if err != nil {
		s.warnf("could not look for the services in the catalog: %v", err)
		return
	}
	for _, name := range slices.DeleteFunc(unmentioned, registered) {
		s.warnf("%q has no instance here and no config entry names it; check the spelling.", name)
	}
}

func (s *meshSession) print(text string) error {
	_, err := io.WriteString(s.stdout, printable.Lines(text))
	return err
}

type runOptions struct {
	apply  bool
	backup string
	// command is the command line that prints the plan.
	command string
	check   func(context.Context, plan.Step) error
}

// run prints a plan and, if asked to, carries it out.
func (s *meshSession) run(ctx context.Context, p plan.Plan, o runOptions) error {
	if err := s.print(p.Text()); err != nil {
		return err
	}
	switch {
	case len(p.Steps) == 0:
		return s.print("Nothing to change.\n")
	case !o.apply:
		return s.print("\nNothing was written. To carry out this plan, run the command again with -apply.\n")
	}

	trustDomain, err := s.consul.TrustDomain(ctx)
	if err != nil {
		return err
	}
	path, err := meshprotocol.Backup{
		Created: time.Now().UTC().Format(time.RFC3339), Command: o.command,
		TrustDomain: trustDomain, Entries: plan.Originals(p.Steps),
	}.Save(o.backup)
	if err != nil {
		return fmt.Errorf("nothing was written: %w", err)
	}
	undo := protocolCommand("restore", []string{"-apply"}, []string{path})
	if err := s.print(fmt.Sprintf("\nSaved a backup in %s\nTo undo this command, or before repeating it if it is cut short, run:\n  %s\n\n", path, undo)); err != nil {
		return err
	}

	// From here a lost terminal or a closed pipe must not stop us half way.
	ignored := make(chan os.Signal, 1)
	signal.Notify(ignored, syscall.SIGHUP, syscall.SIGPIPE)
	defer signal.Stop(ignored)
	say := func(line string) { fmt.Fprintln(s.stdout, printable.Line(line)) }

	err = meshprotocol.Applier{Consul: s.consul, Check: o.check, Progress: say, RollbackTimeout: rollbackTimeout}.Apply(ctx, p.Steps)
	if failure, ok := errors.AsType[*meshprotocol.ApplyError](err); ok && failure.Unfinished != nil {
		return fmt.Errorf("%w\nTo see what differs from the backup, run this, and add -apply to put it back:\n  %s",
			err, protocolCommand("restore", nil, []string{path}))
	}
	if err == nil {
		say("Done.")
	}
	return err
}

// protocolCommand spells a command so that it can be pasted into a shell.
func protocolCommand(name string, options, operands []string) string {
	words := append([]string{commandLine("protocol " + name)}, options...)
	if slices.ContainsFunc(operands, func(operand string) bool { return strings.HasPrefix(operand, "-") }) {
		words = append(words, "--")
	}
	for _, operand := range operands {
		if strings.ContainsFunc(operand, needsQuoting) {
			operand = "'" + strings.ReplaceAll(operand, "'", `'\''`) + "'"
		}
		words = append(words, operand)
	}
	return strings.Join(words, " ")
}

func needsQuoting(r rune) bool {
	plain := 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' || strings.ContainsRune("-_./", r)
	return !plain
}
