// Package cli is the operator's command line. Commands follow Nomad's habits:
// single-dash flags, results on stdout, and exit status 0 for success, 1 for a
// failure and 2 for wrong usage.
package cli

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

const program = nomad.PluginName

const (
	exitOK      = 0
	exitFailure = 1
	exitUsage   = 2
)

// errReported fails a command whose output has already said why.
var errReported = errors.New("failure already reported")

// A command is one word of the command line.
type command struct {
	name    string
	summary string
	run     func(ctx context.Context, c *console, args []string) error
}

func commands() []command {
	return []command{
		{"status", "Show the certificates on this node", runStatus},
		{"renew", "Renew certificates now", runRenew},
		{"probe", "Call an address or a service, and say why that fails", runProbe},
		{"validate", "Check a job's leaf tasks before it is submitted", runValidate},
		{"doctor", "Check this node, from its Nomad client's configuration", runDoctor},
		{"servers", "List Nomad's or Consul's reachable servers by RPC address", runServers},
		{"protocol", "Explain or switch a Consul service's protocol", runProtocol},
		{"version", "Print the version", runVersion},
	}
}

// Run carries out the command in args and returns the process's exit status.
func Run(args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	// The first signal lets a command clean up; a second one ends it.
	context.AfterFunc(ctx, stop)

	if len(args) > 0 && (args[0] == "-v" || args[0] == "-version" || args[0] == "--version") {
		args = append([]string{"version"}, args[1:]...)
	}
	c := &console{stdin: stdin, stdout: stdout, stderr: stderr}
	const about = `A Nomad task driver that gives tasks their Consul service certificates as files.
Nomad runs this program from its plugin_dir; operators run these commands.`
	return c.exitStatus(dispatch(ctx, c, "", about, commands(), args))
}

// dispatch runs the command that args begin with. parent holds the words
// before it, such as "protocol".
func dispatch(ctx context.Context, c *console, parent, about string, table []command, args []string) error {
	if len(args) == 0 {
		printCommands(c.stderr, parent, about, table)
		return &usageError{command: parent, problem: "name a command"}
	}
	name, rest := args[0], args[1:]
	switch name {
	case "help", "-h", "-help", "--help":
		if len(rest) == 0 || rest[0] == "-help" {
			printCommands(c.stdout, parent, about, table)
			return nil
		}
		return dispatch(ctx, c, parent, about, table, append(rest[:len(rest):len(rest)], "-help"))
	}
	for _, cmd := range table {
		if cmd.name == name {
			return cmd.run(ctx, c, rest)
		}
	}
	return &usageError{command: parent, problem: fmt.Sprintf("unknown command %q", name)}
}

func printCommands(w io.Writer, parent, about string, table []command) {
	fmt.Fprintf(w, "Usage: %s COMMAND [options] [arguments]\n\n%s\n\nCommands:\n", commandLine(parent), about)
	for _, cmd := range table {
		fmt.Fprintf(w, "  %-10s %s\n", cmd.name, cmd.summary)
	}
}

func commandLine(words string) string {
	if words == "" {
		return program
	}
	return program + " " + words
}

// exitStatus reports a command's error, if that is still to be done.
func (c *console) exitStatus(err error) int {
	if err == nil || errors.Is(err, flag.ErrHelp) {
		return exitOK
	}
	if errors.Is(err, errReported) {
		return exitFailure
	}
	fmt.Fprintf(c.stderr, "Error: %s\n", printable.Lines(err.Error()))
	if usage, ok := errors.AsType[*usageError](err); ok {
		fmt.Fprintf(c.stderr, "For help, run: %s -help\n", commandLine(usage.command))
		return exitUsage
	}
	return exitFailure
}
