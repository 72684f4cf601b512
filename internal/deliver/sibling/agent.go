package sibling

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"
	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad/nomadapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
)

const (
	taskRunning = "running"

	requestTimeout = 10 * time.Second
	// lookupTimeout is short, since a start or a reload waits for the answer and
	// can do without it.
	lookupTimeout = 2 * time.Second
	// Nomad answers a restart once the task has stopped, which takes up to its
	// shutdown_delay and kill_timeout. Giving up sooner would restart it twice.
	restartTimeout = 30 * time.Minute

	// probeTask cannot be a real task's name, since Nomad allows no slash in one. The agent
	// logs it.
	probeTask = "leaf/checking-permission-only"

	maxReplyText = 200
)

var (
	errNotRunning = errors.New("the task is not running")
	errNoSuchTask = errors.New("the allocation has no such task")
	errDenied     = errors.New("permission denied")
)

// agent is Nomad's API, narrowed to the supplier's own allocation.
type agent struct {
	supplier    Supplier
	allocations *api.Allocations
	// unusable is why there is no client, if there is none.
	unusable error
}

func newAgent(s Supplier) *agent {
	client, err := nomadapi.New(s.Nomad)
	if err != nil {
		return &agent{supplier: s, unusable: err}
	}
	return &agent{supplier: s, allocations: client.Allocations()}
}

func (a *agent) call(ctx context.Context, timeout time.Duration, request func(*api.Allocation, *api.QueryOptions) error) error {
	if a.unusable != nil {
		return a.unusable
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	options := &api.QueryOptions{Namespace: a.supplier.Namespace, AuthToken: a.supplier.NomadToken}
	return a.explain(request(&api.Allocation{ID: a.supplier.AllocID}, options.WithContext(ctx)))
}

func (a *agent) allocation(ctx context.Context) (alloc *api.Allocation, err error) {
	err = a.call(ctx, lookupTimeout, func(own *api.Allocation, options *api.QueryOptions) (err error) {
		alloc, _, err = a.allocations.Info(own.ID, options)
		return err
	})
	return alloc, err
}

// jobGroup returns the supplier's group as the job declares it.
func (a *agent) jobGroup(ctx context.Context) (*api.TaskGroup, error) {
	alloc, err := a.allocation(ctx)
	if err != nil || alloc.Job == nil {
		return nil, err
	}
	return alloc.Job.LookupTaskGroup(alloc.TaskGroup), nil
}

// taskState returns nil if Nomad does not say.
func (a *agent) taskState(ctx context.Context, task string) *api.TaskState {
	alloc, err := a.allocation(ctx)
	if err != nil {
		return nil
	}
	return alloc.TaskStates[task]
}

func (a *agent) reload(ctx context.Context, deliver config.Deliver, mode config.ChangeMode) error {
	if mode == config.ChangeRestart {
		return a.restart(ctx, deliver.Task, restartTimeout)
	}
	return a.signal(ctx, deliver.Task, deliver.ChangeSignal, requestTimeout)
}

// hasTask asks, with no need for read-job, about a task that Nomad has not begun
// to start. Should it start just then, SIGCONT does it no harm.
func (a *agent) hasTask(ctx context.Context, task string) (bool, error) {
	switch err := a.signal(ctx, task, unix.SIGCONT, lookupTimeout); {
	case err == nil, errors.Is(err, errNotRunning):
		return true, nil
	case errors.Is(err, errNoSuchTask):
		return false, nil
	default:
		return false, err
	}
}

func (a *agent) signal(ctx context.Context, task string, signal unix.Signal, timeout time.Duration) error {
	return a.call(ctx, timeout, func(own *api.Allocation, options *api.QueryOptions) error {
		return a.allocations.Signal(own, options, task, unix.SignalName(signal))
	})
}

func (a *agent) restart(ctx context.Context, task string, timeout time.Duration) error {
	return a.call(ctx, timeout, func(own *api.Allocation, options *api.QueryOptions) error {
		return a.allocations.Restart(own, task, options)
	})
}

// checkReloads proves that a reload would be allowed, without making one: Nomad
// checks the token before it looks for the task.
func (a *agent) checkReloads(ctx context.Context) error {
	if err := a.restart(ctx, probeTask, requestTimeout); !errors.Is(err, errNoSuchTask) {
		return err
	}
	return nil
}

// explain sorts a failure and adds its fix. Nomad gives most as text alone.
func (a *agent) explain(err error) error {
	if err == nil {
		return nil
	}
	if nomadapi.Denied(err) {
		return fmt.Errorf("%w by Nomad; %s", errDenied, a.policyFix())
	}
	address := a.supplier.Nomad.Address
	reply, answered := errors.AsType[api.UnexpectedResponseError](err)
	if !answered {
		return fmt.Errorf("no answer from the Nomad agent at %s: %w", address,
			neterr.WithFix(err, "set nomad { address } and its TLS files in the plugin's configuration"))
	}
	text := strings.ToLower(reply.Body())
	switch {
	// A driver's own "task not found for given id" is a task between two runs.
	case strings.Contains(text, "task not running"), strings.Contains(text, "task not found for given id"):
		return errNotRunning
	case strings.HasSuffix(text, "task not found"), strings.Contains(text, "could not find task runner"):
		return errNoSuchTask
	case strings.Contains(text, "unknown allocation"), strings.Contains(text, "alloc not found"):
		return fmt.Errorf("the Nomad agent at %s does not know this allocation; set nomad { address } to this client", address)
	case strings.Contains(text, "https server"):
		return fmt.Errorf("the Nomad agent at %s expects TLS; give nomad { address } an https URL, and set ca_file", address)
	}
	return fmt.Errorf("the Nomad agent at %s answered %d: %.*q", address, reply.StatusCode(), maxReplyText, a.withoutTokens(reply.Body()))
}

// withoutTokens guards against a proxy that echoes the request.
func (a *agent) withoutTokens(text string) string {
	pluginToken, _ := a.supplier.Nomad.CurrentToken()
	if token := cmp.Or(a.supplier.NomadToken, pluginToken); token != "" {
		return strings.ReplaceAll(text, token, "[token]")
	}
	return text
}

func (a *agent) policyFix() string {
	policy := fmt.Sprintf(`namespace %q { capabilities = ["alloc-lifecycle", "read-job"] }`, cmp.Or(a.supplier.Namespace, api.DefaultNamespace))
	switch {
	case a.supplier.NomadToken != "":
		return "the task's NOMAD_TOKEN needs the policy " + policy + `; attach it with "nomad acl policy apply -namespace NAMESPACE -job JOB"`
	case a.supplier.Nomad.HasToken():
		return "the plugin's Nomad token needs the policy " + policy
	}
	return "set nomad { token_file } in the plugin's configuration, or identity { env = true } in this task, and grant it " + policy
}
