package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/doctor"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/validate"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/node"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const validateHelp = `Finds the mistakes that the driver would report at the start of a job's leaf
tasks. FILE is HCL, which needs nomad on PATH, or JSON; "-" is standard input.
It contacts no server, and takes 30 seconds at most. Exits 1 for a mistake.

With -config it also applies that node's rules. What only a node can know, such
as a runtime variable, its programs or a token's rights, is not checked.`

const validateTimeout = 30 * time.Second

func runValidate(ctx context.Context, c *console, args []string) error {
	f := c.newFlags("validate", "[-config PATH] [-var K=V] [-var-file F] FILE", validateHelp)
	paths := f.list("config", "The `path` of a Nomad client's configuration, a file or a directory. It may be repeated")
	vars := f.list("var", "An HCL variable, as `name=value`. It may be repeated")
	varFiles := f.list("var-file", "A `file` of HCL variables. It may be repeated")
	operands, err := f.parse(args, 1, 1)
	if err != nil {
		return err
	}
	var rules *validate.Node
	if len(*paths) > 0 {
		plugin, err := doctor.ReadPlugin(*paths)
		if err != nil {
			return fmt.Errorf("-config: %w", err)
		}
		rules = &validate.Node{Plugin: plugin, Capabilities: node.NewIssuer(issuer.Options{Plugin: plugin}).Capabilities()}
	}
	source := validate.Source{Name: operands[0], Vars: *vars, VarFiles: *varFiles}
	if source.Name == "-" {
		source.Name, source.Reader = "stdin", c.stdin
	}
	job, err := readJob(ctx, source)
	if err != nil {
		return fmt.Errorf("%s: %w", source.Name, err)
	}

	findings, tasks := validate.Check(job, cmp.Or(os.Getenv("NOMAD_NAMESPACE"), api.DefaultNamespace), rules)
	mistakes := 0
	for _, finding := range findings {
		severity := "warning"
		if !finding.Warning {
			severity, mistakes = "error", mistakes+1
		}
		fmt.Fprintln(c.stdout, printable.Line(fmt.Sprintf("%s: group %q, task %q: %s", severity, finding.Group, finding.Task, finding.Message)))
	}
	_, err = fmt.Fprintf(c.stdout, "Leaf tasks: %d. Errors: %d. Warnings: %d.\n", tasks, mistakes, len(findings)-mistakes)
	if mistakes > 0 {
		return errReported
	}
	return err
}

// readJob gives up on a pipe that nobody writes to.
func readJob(ctx context.Context, source validate.Source) (*api.Job, error) {
	type result struct {
		job *api.Job
		err error
	}
	ctx, cancel := context.WithTimeout(ctx, validateTimeout)
	defer cancel()
	read := wait.ResultOr(ctx, result{err: fmt.Errorf("it was not read within %s", validateTimeout)}, func() result {
		if source.Reader == nil {
			file, err := os.Open(source.Name)
			if err != nil {
				return result{err: errors.Unwrap(err)} // the message has the path already
			}
			defer file.Close()
			source.Reader = file
		}
		job, err := validate.Read(ctx, source)
		return result{job, err}
	})
	return read.job, read.err
}
