package driver

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/policy"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/rotate"
)

const (
	// quietWait is how long a start may wait for Consul before the user is told.
	quietWait = time.Second
	// mostWaitEvents leaves room among the ten events that Nomad keeps.
	mostWaitEvents = 3
	// replicationPatience covers a token that was made just before the start and
	// has not reached every Consul server.
	replicationPatience = 3 * time.Second
)

// issuer asks Consul for one task's leaves, with the token and the names that
// policy allows it.
type issuer struct {
	driver    *Driver
	grant     policy.Grant
	taskToken string
}

func (d *Driver) newIssuer(grant policy.Grant, taskToken string) rotate.Issuer {
	return &issuer{driver: d, grant: grant, taskToken: taskToken}
}

func (i *issuer) Mints() bool { return i.driver.config.Issuer == config.IssuerServers }

func (i *issuer) token() (string, error) {
	if i.grant.UsePluginToken {
		return i.driver.config.Consul.CurrentToken()
	}
	return i.taskToken, nil
}

func (i *issuer) Want(ctx context.Context, trustDomain string) (identity.Spec, error) {
	var datacenter string
	if i.Mints() {
		token, err := i.token()
		if err != nil {
			return identity.Spec{}, err
		}
		if datacenter, err = i.driver.consul.Datacenter(ctx, token); err != nil {
			return identity.Spec{}, markRefusal(err)
		}
	}
	want, err := i.grant.Spec(datacenter, trustDomain)
	if err != nil {
		return want, &rotate.RefusedError{Err: err}
	}
	return want, nil
}

func (i *issuer) Issue(ctx context.Context, request rotate.Request) (identity.Leaf, error) {
	token, err := i.token()
	if err != nil {
		return identity.Leaf{}, err
	}
	began := time.Now()
	leaf, err := i.driver.consul.Issue(ctx, consul.Request{
		Spec: request.Spec, Token: token, PluginToken: i.grant.UsePluginToken, Unwanted: request.Unwanted, Urgent: request.Urgent,
	})
	i.driver.metrics.ObserveIssue(time.Since(began), err)
	return leaf, markRefusal(err)
}

// authority is the node's source of roots.
type authority struct{ *consul.Client }

func (a authority) Roots(ctx context.Context) (*identity.Roots, error) {
	roots, err := a.Client.Roots(ctx)
	return roots, markRefusal(err)
}

func markRefusal(err error) error {
	switch {
	case consul.UnknownToken(err):
		return &rotate.RefusedError{Err: err, Patience: replicationPatience}
	case consul.Permanent(err):
		return &rotate.RefusedError{Err: err}
	}
	return err
}

// firstSet waits up to start_timeout for a set, and explains the wait in task
// events while it lasts.
func (d *Driver) firstSet(ctx context.Context, t *task, issuer rotate.Issuer) (*identity.Bundle, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, d.config.StartTimeout, errors.New("no answer; check that Consul is up and has a leader"))
	defer cancel()
	defer context.AfterFunc(d.ctx, cancel)()

	notice := &waitNotice{task: t, timeout: d.config.StartTimeout, cause: "Consul has not answered yet"}
	timer := time.AfterFunc(quietWait, notice.begin)
	bundle, err := d.rotation.First(ctx, issuer, notice.setback)
	timer.Stop()
	notice.end()

	switch {
	case err == nil:
		if warning := rotate.NamesWarning(nil, bundle); warning != "" {
			t.logger.Warn(warning)
			t.event(warning)
		}
		return bundle, nil
	case is[*rotate.RefusedError](err) && consul.NodeFault(err):
		return nil, err
	case is[*rotate.RefusedError](err):
		return nil, jobError{err}
	}
	return nil, fmt.Errorf("no certificate for service %q within start_timeout (%s): %w", t.Config.Service, d.config.StartTimeout, err)
}

// waitNotice tells the user why a start is waiting, and again when the reason changes.
type waitNotice struct {
	task    *task
	timeout time.Duration

	mu    sync.Mutex
	cause string
	sent  int
	ended bool
}

func (n *waitNotice) begin() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.send()
}

func (n *waitNotice) setback(err error) {
	// A refusal is about to fail the start, and that event will say why.
	if _, refused := errors.AsType[*rotate.RefusedError](err); refused {
		n.end()
		return
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	changed := err.Error() != n.cause
	n.cause = err.Error()
	if changed && n.sent > 0 {
		n.send()
	}
}

func (n *waitNotice) end() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.ended = true
}

func (n *waitNotice) send() {
	if !n.ended && n.sent < mostWaitEvents {
		n.sent++
		n.task.event(fmt.Sprintf("Waiting up to %s for a certificate for service %q: %s", n.timeout, n.task.Config.Service, n.cause))
	}
}
