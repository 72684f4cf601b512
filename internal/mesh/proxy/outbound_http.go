package proxy

import (
	"cmp"
	"math/rand/v2"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/forward"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/httprule"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// The pause before a route's retry is random, up to a limit that doubles between these. They are Envoy's.
const firstRetryDelay, lastRetryDelay = 25 * time.Millisecond, 250 * time.Millisecond

func (s *server) serveOutboundHTTP(l *listener, c *config, listener *mesh.Upstream, program *socket) {
	u, side := c.upstreams[listener.Destination.String()], forward.Side{Name: "outbound proxy of " + c.Service}
	first := &request{name: c.Service + " -> " + listener.Destination.String(), from: program.RemoteAddr(), counters: &u.counters}
	// The program's idle connections stay, since it could not tell whether a request was lost with one.
	if refusal := s.admitHTTP(&u.counters, listener.MaxConnections, func() bool { return false }); refusal != "" {
		s.turnAway(l, program, side, first, forward.Failf(forward.OverLimit, "%s", refusal))
		return
	}
	u.ok.Add(1)
	route, _ := c.Route(listener.Destination)
	protocol := route.Protocol
	l.http.Serve(s.newCallerConn(program, first.name, &u.counters, func() { s.release(&u.counters) }), side, func(x *forward.Exchange) {
		// Each request goes by the present snapshot, in which the port may lead elsewhere.
		k := &call{server: s, x: x, config: s.config.Load(), request: first}
		if k.listener = k.config.Listeners.UpstreamAt(l.at); k.listener != nil {
			name := k.listener.Destination.String()
			if k.upstream = k.config.upstreams[name]; k.upstream != u {
				k.request = &request{name: k.config.Service + " -> " + name, from: first.from, counters: &k.upstream.counters}
			}
		}
		s.serveRequest(x, k.request, func() *forward.Failure { return k.carry(protocol) })
	})
}

// call is one request to an upstream.
type call struct {
	server   *server
	config   *config
	x        *forward.Exchange
	request  *request
	listener *mesh.Upstream
	upstream *upstream

	choice mesh.Choice
	// key is what the resolver hashes.
	key string
	// tried has the instances of the present round of attempts, and earlier those of the rounds before.
	tried, earlier []*instance
}

// carry takes the protocol with which the connection began.
func (k *call) carry(protocol mesh.Protocol) *forward.Failure {
	x := k.x
	if k.listener == nil {
		return forward.Failf(forward.Unavailable, "this port has no upstream any more")
	}
	route, _ := k.config.Route(k.listener.Destination)
	if route.Protocol.IsHTTP() {
		protocol = route.Protocol
	} else {
		x.CloseCaller() // the next connection is carried as TCP
	}
	x.HTTP2 = protocol.IsHTTP2()
	if failure := x.Prepare(k.listener.Destination.Name); failure != nil {
		return failure
	}
	if refusal := cmp.Or(route.Refusal, k.config.TLS.Outgoing.Refusal); refusal != "" {
		return forward.Failf(forward.Unavailable, "%s", refusal)
	}
	var matched bool
	if k.choice, matched = route.Choose(&x.Request, rand.Uint64()); !matched {
		return forward.Failf(forward.NoRoute, "no route matches the request")
	}
	if failure := k.server.admitRequest(x, k.request, k.listener.MaxRequests); failure != nil {
		return failure
	}

	rule, client := k.choice.Rule, x.Client()
	changes := []*mesh.Headers{&k.choice.Split.Headers, &rule.Headers}
	x.Begin(rule.Timeouts.Request, rule.Timeouts.Idle)
	x.Request.RewritePrefix(rule.Match.Path, rule.PrefixRewrite)
	for _, headers := range changes {
		headers.Request.Apply(x.Request.Header, &x.Request, client)
	}
	var cookies []string
	k.key, cookies = httprule.HashKey(rule.Hash, &x.Request, client.Addr(), rand.Uint64())

	response, served, failure := k.sendWithRetries()
	if failure != nil {
		return failure
	}
	defer k.upstream.http.release(served)
	for _, cookie := range cookies {
		response.Header.Add("Set-Cookie", cookie)
	}
	for _, headers := range changes {
		headers.Response.Apply(response.Header, &x.Request, client)
	}
	return x.Respond(response)
}

// sendWithRetries repeats the request as far as its route allows.
func (k *call) sendWithRetries() (*forward.Response, *instance, *forward.Failure) {
	retry := k.choice.Rule.Retry
	for retries := 1; ; retries++ {
		response, served, failure := k.send()
		if retries > retry.Count || !retry.Covers(outcomeOf(response, failure)) || !k.x.Rewind() {
			return response, served, failure
		}
		if response != nil {
			response.Discard()
			k.upstream.http.release(served)
		}
		k.earlier, k.tried = append(k.earlier, k.tried...), nil
		if !wait.Sleep(k.x.Context(), wait.RandomDelay(wait.Doubled(retries, firstRetryDelay, lastRetryDelay))) {
			return nil, nil, k.x.Cancelled()
		}
		k.upstream.countRequests(func(all *mesh.Requests) { all.Retries++ })
	}
}

// send moves on to another instance for as long as the request cannot have reached a program.
func (k *call) send() (response *forward.Response, served *instance, failure *forward.Failure) {
	b := &k.upstream.http
	for {
		target, next := b.pick(k)
		if next == nil {
			return nil, nil, cmp.Or(failure, forward.Failf(forward.Unavailable, "%v", noInstances(k.choice.Resolver.Targets)))
		}
		k.tried = append(k.tried, next)
		response, failure = k.x.Send(next.pool)
		if failure == nil || failure.Status >= 500 && failure.Kind != forward.OverLimit { // else the instance is not to blame
			k.record(target, next, outcomeOf(response, failure))
		}
		if failure == nil {
			return response, next, nil
		}
		if b.release(next); !failure.Undelivered || !k.x.Rewind() {
			return nil, nil, failure
		}
	}
}

func (k *call) record(target *mesh.Target, i *instance, outcome httprule.Outcome) {
	if duration := k.upstream.http.record(target, i, k.listener.Ejection, outcome); duration > 0 {
		k.upstream.countRequests(func(all *mesh.Requests) { all.Ejections++ })
		k.server.log.printf("ejected %s, %s, for %s: its requests keep failing", k.request.name, i.pool.Name, duration)
	}
}

func outcomeOf(response *forward.Response, failure *forward.Failure) httprule.Outcome {
	if failure != nil && failure.Kind == forward.HeadTooLarge {
		return httprule.Outcome{Status: failure.Status}
	} else if failure != nil {
		return httprule.Outcome{Undelivered: failure.Undelivered}
	}
	return httprule.Outcome{Status: response.Status, Header: response.Header}
}
