// Package rejoin gives a stranded Nomad client the servers that Consul lists.
// It never touches a list in which one server answers.
package rejoin

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/hashicorp/go-hclog"
	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/discover"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad/nomadapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// checkInterval is how often a working client is checked, with one probe of one server.
	checkInterval = 5 * time.Second
	retryInterval = 2 * time.Second
	// roundTimeout allows for the client's own ping of each address it is given.
	roundTimeout = 45 * time.Second
	readTimeout  = 15 * time.Second
	// blockedInterval follows a read that timed out. The client keeps working on
	// such a read for minutes, and it counts against the API's connection limit.
	blockedInterval = 30 * time.Second
	// quietFor passes without a warning, because the client's API opens, and
	// finds its first server, only after the plugin has started.
	quietFor = 10 * time.Second
)

var (
	errNoServerForACLs = errors.New("the client's API cannot check a token, as happens under Nomad's ACLs until the client has reached a server, " +
		`so rejoin cannot help it; give the client server_join { retry_join = ["exec=nomad-driver-leaf servers -ips"] } ` +
		"(Nomad 1.7 and later), or the servers' addresses")
	errBlocked = errors.New("the client's API gave no answer in time")
	errDenied  = errors.New(`the plugin's Nomad token was denied; set token_file in the plugin's nomad block to one with agent { policy = "write" }`)
)

// Run watches this client's list of servers until ctx ends.
func Run(ctx context.Context, p config.Plugin, logger hclog.Logger) {
	r := &rejoiner{settings: p, logger: logger}
	repeat(ctx, logger, r.round)
}

type rejoiner struct {
	settings config.Plugin
	logger   hclog.Logger

	client *nomad.Client
	finder discover.Nomad
	// lastGood is probed first, and alone while it answers.
	lastGood string
}

// repeat warns once of each cause for as long as rounds keep failing.
func repeat(ctx context.Context, logger hclog.Logger, round func(context.Context) error) {
	warned := map[string]bool{}
	for lastWorked := time.Now(); ; {
		err := round(ctx)
		if ctx.Err() != nil {
			return
		}
		pause := retryInterval
		switch {
		case err == nil:
			pause, lastWorked = checkInterval, time.Now()
			clear(warned)
		case errors.Is(err, errBlocked):
			pause, err = blockedInterval, errNoServerForACLs
		}
		if err != nil && time.Since(lastWorked) >= quietFor && !warned[err.Error()] {
			warned[err.Error()] = true
			logger.Warn("cannot repair this client's list of servers", "error", err)
		}
		if !wait.Sleep(ctx, pause-wait.RandomDelay(pause/5)) {
			return
		}
	}
}

// round returns nil if the client's list works, or has been made to.
func (r *rejoiner) round(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, roundTimeout)
	defer cancel()
	if err := r.connect(ctx); err != nil {
		return err
	}
	held, err := r.heldServers(ctx)
	if err != nil || r.anyAnswers(ctx, held) {
		return err
	}
	listed, err := r.finder.List(ctx)
	if err != nil {
		return err
	}
	// The catalog keeps dead servers, and a silent one costs seconds to probe.
	if fresh := without(listed, held); len(fresh) > 0 {
		listed = fresh
	}
	live, err := discover.Reachable(discover.Probe(ctx, listed, r.finder.Probe))
	if err != nil {
		return err
	}

	// The search took time, in which the client may have helped itself.
	now, err := r.heldServers(ctx)
	if err != nil || slices.ContainsFunc(now, func(address string) bool { return slices.Contains(live, address) }) {
		return err
	}
	if r.anyAnswers(ctx, without(now, held)) {
		return nil
	}
	path := "/v1/agent/servers?" + url.Values{"address": live}.Encode()
	if _, err := r.client.Raw().Write(path, nil, nil, new(nomad.WriteOptions).WithContext(ctx)); err != nil {
		return r.explain(err)
	}
	r.logger.Info("replaced this client's list of servers, none of which answered", "old", held, "new", live)
	return nil
}

// connect does its work once, as soon as the client's API names its region.
func (r *rejoiner) connect(ctx context.Context) (err error) {
	if r.finder.Region != "" {
		return nil
	}
	if r.client == nil {
		if r.client, err = nomadapi.New(r.settings.Nomad.Endpoint); err != nil {
			return err
		}
	}
	var self struct{ Config struct{ Region string } }
	if err := r.read(ctx, "/v1/agent/self", &self); err != nil {
		return err
	}
	if self.Config.Region == "" {
		return fmt.Errorf("the Nomad agent at %s names no region", r.settings.Nomad.Address)
	}
	consul, err := consulapi.New(r.settings.Consul.Endpoint)
	if err != nil {
		return err
	}
	r.finder = discover.Nomad{Consul: consul.Client, Service: r.settings.Nomad.ServerServiceName, Region: self.Config.Region, TLS: r.settings.Nomad.TLS}
	return nil
}

func (r *rejoiner) heldServers(ctx context.Context) (held []string, err error) {
	err = r.read(ctx, "/v1/agent/servers", &held)
	return held, err
}

// read is answered at once, unless the client is asking a server about the token.
func (r *rejoiner) read(ctx context.Context, path string, reply any) error {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	_, err := r.client.Raw().Query(path, reply, new(nomad.QueryOptions).WithContext(ctx))
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return errBlocked
	}
	return r.explain(err)
}

func without(addresses, unwanted []string) []string {
	return slices.DeleteFunc(slices.Clone(addresses), func(address string) bool { return slices.Contains(unwanted, address) })
}

func (r *rejoiner) anyAnswers(ctx context.Context, held []string) bool {
	// A server that forwards to our region keeps the client working too.
	works := func(err error) bool { return err == nil || errors.Is(err, discover.ErrFederated) }
	if slices.Contains(held, r.lastGood) {
		if works(r.finder.Probe(ctx, r.lastGood)) {
			return true
		}
		held = without(held, []string{r.lastGood})
	}
	r.lastGood = ""
	servers := discover.Probe(ctx, held, r.finder.Probe)
	for _, i := range rand.Perm(len(servers)) {
		if works(servers[i].Err) {
			r.lastGood = servers[i].Address
			return true
		}
	}
	return false
}

func (r *rejoiner) explain(err error) error {
	refusal, _ := errors.AsType[nomad.UnexpectedResponseError](err)
	switch {
	case nomadapi.Denied(err):
		return errDenied
	case refusal.StatusCode() == http.StatusInternalServerError:
		return errNoServerForACLs
	}
	return fmt.Errorf("ask the Nomad agent at %s: %w", r.settings.Nomad.Address, neterr.Plain(err))
}
