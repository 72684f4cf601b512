package consul

import (
	"context"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

const (
	// firstIndex is below that of every real leaf, so the agent answers from
	// its cache or signs at once. With no index, some releases first wait out
	// a fetch that an earlier watch left behind, for up to ten minutes.
	firstIndex = 1
	// firstWait outlasts Consul's 7 s wait for a leader, to get that error.
	firstWait = 10 * time.Second
	// replacementWait is short, since the request holds a slot meanwhile.
	replacementWait = 2 * time.Second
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
}

func (c *Client) issueFromAgent(ctx context.Context, request Request) (identity.Leaf, error) {
	query := leafQuery{service: request.Want.Service, token: request.Token, index: firstIndex, urgent: request.Urgent}
	reply, err := c.shareLeaf(ctx, query, firstWait)
	if err == nil && request.Unwanted != nil && request.Unwanted(reply.leaf) {
		query.index = max(reply.index, firstIndex)
		reply, err = c.shareLeaf(ctx, query, replacementWait)
	}
	return reply.leaf, explainDenial(err, request)
}

func (c *Client) shareLeaf(ctx context.Context, query leafQuery, wait time.Duration) (leafReply, error) {
	window := requestTimeout
	if query.urgent {
		window = urgentShareWindow
	}
	return c.leaves.share(ctx, query, window, func(ctx context.Context, sending func()) (reply leafReply, err error) {
		err = c.sign(ctx, query.urgent, func(ctx context.Context) error {
			sending()
			reply, err = c.readLeaf(ctx, query, wait)
			return err
		})
		return reply, err
	})
}

func (c *Client) readLeaf(ctx context.Context, query leafQuery, wait time.Duration) (reply leafReply, err error) {
	err = c.ask(ctx, "leaf", requestTimeout, func(ctx context.Context, agent *api.Client) error {
		options := api.QueryOptions{Token: query.token, WaitIndex: query.index, WaitTime: wait}
		leaf, meta, err := agent.Agent().ConnectCALeaf(query.service, options.WithContext(ctx))
		if err != nil {
			return err
		}
		reply.index = meta.LastIndex
		reply.leaf, err = identity.ParseLeaf([]byte(leaf.CertPEM), []byte(leaf.PrivateKeyPEM))
		return err
	})
	return reply, err
}
