package consulagent

import (
	"context"
	"errors"
	"net/http/httptrace"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// firstIndex is below that of every real leaf, so the agent answers from
	// its cache or signs at once. With no index, some releases first wait out
	// a fetch that an earlier watch left behind, for up to ten minutes.
	firstIndex = 1
	// firstWait is longer than Consul's 7 s wait for a leader, to get that error.
	firstWait = 10 * time.Second
	// replacementWait is how long the agent is given to replace a leaf.
	replacementWait = 2 * time.Second
	// renewalHold is the part of that for which a renewal holds a slot.
	renewalHold = 50 * time.Millisecond
	// refreshWait is longer than the 30 s over which an agent spreads its work after
	// a change of root. From Consul 1.16 the refresh that a request begins lasts
	// only for the request's wait, and the next one picks a new random delay.
	refreshWait = time.Minute
	// urgentShareWindow is the age up to which a start joins another's request.
	urgentShareWindow = time.Second
)

// leafQuery is what makes two requests to the agent the same.
type leafQuery struct {
	service, token string
	index          uint64
	urgent         bool
}

type leafReply struct {
	leaf  identity.Leaf
	index uint64
	// noticesDisconnect is set for Consul 1.9 and later. An earlier agent keeps an
	// abandoned request's connection, of which it allows 200, until its wait ends.
	noticesDisconnect bool
}

var errDisconnected = errors.New("the request was left with the agent")

// fetch returns the agent's leaf, after giving it a moment to replace a stale one.
func (a *agent) fetch(ctx context.Context, request issuer.Request, isStale func(identity.Leaf) bool) (identity.Leaf, error) {
	if err := a.checkRight(ctx, request); err != nil {
		return identity.Leaf{}, consul.ExplainDenial(err, request)
	}
	reply, err := a.takeLeaf(ctx, request, isStale)
	if consul.IsTokenRefused(err) {
		// From Consul 1.16 all who wait for a leaf get the outcome of one
		// signing, which may have been made with another caller's token.
		reply, err = a.takeLeaf(ctx, request, isStale)
	}
	return reply.leaf, consul.ExplainDenial(err, request)
}

func (a *agent) takeLeaf(ctx context.Context, request issuer.Request, isStale func(identity.Leaf) bool) (leafReply, error) {
	query := leafQuery{service: request.Spec.Service, token: request.Token, index: firstIndex, urgent: request.Urgent}
	cached, err := a.shareLeaf(ctx, query, firstWait, 0)
	if err != nil || !isStale(cached.leaf) {
		return cached, err
	}

	// A request at the leaf's own index has the agent refresh it, and that work
	// goes on after the request has ended.
	refresh, hold := query, renewalHold
	refresh.index = max(cached.index, firstIndex)
	if request.Urgent {
		hold = replacementWait
	}
	waitTime, disconnectAfter := hold, time.Duration(0)
	if cached.noticesDisconnect {
		waitTime, disconnectAfter = refreshWait, hold
	}
	if reply, err := a.shareLeaf(ctx, refresh, waitTime, disconnectAfter); !errors.Is(err, errDisconnected) && (err != nil || reply.index != cached.index) {
		return reply, err
	}
	if request.Urgent {
		return cached, nil
	}
	if !wait.Sleep(ctx, replacementWait-hold) {
		return leafReply{}, context.Cause(ctx)
	}
	return a.shareLeaf(ctx, query, firstWait, 0)
}

// shareLeaf returns errDisconnected if disconnectAfter is not zero, and no reply came in
// that time.
func (a *agent) shareLeaf(ctx context.Context, query leafQuery, waitTime, disconnectAfter time.Duration) (leafReply, error) {
	window := consul.RequestTimeout
	if query.urgent {
		window = urgentShareWindow
	}
	return a.leaves.Share(ctx, query, window, func(ctx context.Context, sending func()) (reply leafReply, err error) {
		err = a.Sign(ctx, query.urgent, func(ctx context.Context) error {
			sending()
			if disconnectAfter > 0 {
				var cancel func()
				ctx, cancel = withDisconnect(ctx, disconnectAfter)
				defer cancel()
			}
			if reply, err = a.readLeaf(ctx, query, waitTime); err != nil && errors.Is(context.Cause(ctx), errDisconnected) {
				return errDisconnected
			}
			return err
		})
		return reply, err
	})
}

// withDisconnect counts from when the request is written, so that a slow handshake
// cannot keep it from the agent.
func withDisconnect(ctx context.Context, after time.Duration) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{WroteRequest: func(httptrace.WroteRequestInfo) {
		time.AfterFunc(after, func() { cancel(errDisconnected) })
	}}), func() { cancel(nil) }
}

func (a *agent) readLeaf(ctx context.Context, query leafQuery, waitTime time.Duration) (reply leafReply, err error) {
	err = a.Ask(ctx, "leaf", func(ctx context.Context, agent *consulapi.Agent) error {
		options := api.QueryOptions{Token: query.token, WaitIndex: query.index, WaitTime: waitTime}
		leaf, meta, err := agent.Agent().ConnectCALeaf(query.service, options.WithContext(ctx))
		if err != nil {
			return err
		}
		reply.index, reply.noticesDisconnect = meta.LastIndex, meta.DefaultACLPolicy != ""
		reply.leaf, err = identity.ParseLeaf([]byte(leaf.CertPEM), []byte(leaf.PrivateKeyPEM))
		return err
	})
	return reply, err
}
