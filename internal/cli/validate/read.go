package validate

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/textfile"
)

const maxJobFile = 16 << 20

// Source is a job's file, and the variables that go with it.
type Source struct {
	Name           string
	Reader         io.Reader
	Vars, VarFiles []string
}

// Read returns the job in a file of JSON, or of HCL, which the nomad on PATH turns into JSON.
func Read(ctx context.Context, source Source) (*api.Job, error) {
	raw, err := io.ReadAll(io.LimitReader(source.Reader, maxJobFile+1))
	if err != nil {
		return nil, err
	}
	if len(raw) > maxJobFile {
		return nil, fmt.Errorf("it is larger than the limit of %d MiB", maxJobFile>>20)
	}
	text, err := textfile.Decode(raw)
	switch text = bytes.TrimSpace(text); {
	case err != nil:
		return nil, err
	case len(text) == 0:
		return nil, errors.New("it is empty")
	case text[0] != '{':
		// Nomad gets the bytes as they are, so that it refuses now what it would later.
		if text, err = hclToJSON(ctx, source, raw); err != nil {
			return nil, err
		}
	case len(source.Vars)+len(source.VarFiles) > 0:
		return nil, errfix.With(errors.New("a job in JSON has no variables"), "leave out -var and -var-file")
	}
	return decodeJob(text)
}

func hclToJSON(ctx context.Context, source Source, hcl []byte) ([]byte, error) {
	args := []string{"job", "run", "-output", "-no-color"}
	for _, assignment := range source.Vars {
		args = append(args, "-var="+assignment)
	}
	for _, path := range source.VarFiles {
		args = append(args, "-var-file="+path)
	}
	// On standard input, since Nomad would download a path that looks like a URL.
	cmd := exec.CommandContext(ctx, "nomad", append(args, "-")...)
	cmd.Stdin, cmd.WaitDelay = bytes.NewReader(hcl), time.Second
	out, err := cmd.Output()
	exit, failed := errors.AsType[*exec.ExitError](err)
	switch {
	case errors.Is(err, exec.ErrNotFound):
		return nil, errfix.With(errors.New("reading HCL needs nomad on PATH"), `install it, or pass the JSON that "nomad job run -output" prints`)
	case failed:
		reason := cmp.Or(strings.TrimSpace(string(exit.Stderr)), exit.String())
		return nil, fmt.Errorf("nomad cannot read it:\n%s", strings.ReplaceAll(reason, "stdin:", source.Name+":"))
	}
	return out, err
}

// decodeJob takes a job with or without the API's wrapper, as nomad job run -json does.
func decodeJob(text []byte) (*api.Job, error) {
	var file struct {
		api.Job

		Wrapped *api.Job `json:"Job"`
	}
	if err := json.Unmarshal(text, &file); err != nil {
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			return nil, fmt.Errorf("line %d: %w", bytes.Count(text[:syntax.Offset], []byte("\n"))+1, err)
		}
		return nil, err
	}
	job := cmp.Or(file.Wrapped, &file.Job)
	if job.TaskGroups = withoutNil(job.TaskGroups); len(job.TaskGroups) == 0 {
		return nil, errfix.With(errors.New("it holds no job with TaskGroups"), `pass HCL, or the JSON that "nomad job run -output" prints`)
	}
	return job, nil
}

// withoutNil is for the lists of a job in JSON, which may hold null.
func withoutNil[T any](list []*T) []*T {
	return slices.DeleteFunc(slices.Clone(list), func(item *T) bool { return item == nil })
}

func valueOr[T any](pointer *T, fallback T) T { return *cmp.Or(pointer, &fallback) }
