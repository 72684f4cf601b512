// Package discover finds Consul's and Nomad's servers at the addresses where
// they advertise RPC. Peer lists hold Raft addresses, which clients may have no
// route to, so they are compared but never dialled. No probe carries a token.
package discover

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/discover/serverrpc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

const (
	// probeTimeout bounds one probe, from connecting to the last answer.
	probeTimeout = serverrpc.ConnectTimeout + time.Second
	// maxProbes is far above the size of a real cluster.
	maxProbes = 32
	// maxExplained keeps an error short enough for a task event.
	maxExplained = 3
)

// Server is a candidate and the outcome of its probe.
type Server struct {
	// Address is host:port.
	Address string
	// Err is nil for a live server of the wanted region or datacenter.
	Err error
}

// Probe checks each distinct address in parallel, and returns the results in
// the order of their addresses.
func Probe(ctx context.Context, addresses []string, probe func(ctx context.Context, address string) error) []Server {
	addresses = slices.Compact(slices.Sorted(slices.Values(addresses)))
	servers := make([]Server, len(addresses))
	slots := make(chan struct{}, maxProbes)
	var wg sync.WaitGroup
	for i, address := range addresses {
		slots <- struct{}{}
		wg.Go(func() {
			defer func() { <-slots }()
			servers[i] = Server{Address: address, Err: probe(ctx, address)}
		})
	}
	wg.Wait()
	return servers
}

// Reachable returns the addresses of the live servers, shuffled to spread the
// load. If there is none, its error says what went wrong with each.
func Reachable(servers []Server) ([]string, error) {
	var live []string
	for _, server := range servers {
		if server.Err == nil {
			live = append(live, server.Address)
		}
	}
	if len(live) == 0 {
		return nil, fmt.Errorf("no server is reachable: %w", Failures(servers))
	}
	rand.Shuffle(len(live), func(i, j int) { live[i], live[j] = live[j], live[i] })
	return live, nil
}

// Failures describes failed servers in one line, naming a shared cause once. It
// carries their fixes.
func Failures(servers []Server) error {
	var causes, fixes []string
	addresses := map[string][]string{}
	for _, server := range servers {
		cause, fix := errfix.Split(server.Err)
		if fix != "" && !slices.Contains(fixes, fix) {
			fixes = append(fixes, fix)
		}
		if addresses[cause] == nil {
			causes = append(causes, cause)
		}
		addresses[cause] = append(addresses[cause], server.Address)
	}
	var parts []string
	for _, cause := range causes[:min(len(causes), maxExplained)] {
		parts = append(parts, strings.Join(addresses[cause], ", ")+": "+cause)
	}
	if len(causes) > maxExplained {
		parts = append(parts, "and more")
	}
	err := errors.New(strings.Join(parts, "; "))
	if len(fixes) > 0 {
		return errfix.With(err, strings.Join(fixes, "; "))
	}
	return err
}

// peersRequest suits both products, each of which ignores the other's field.
type peersRequest struct {
	Region     string
	Datacenter string
	AllowStale bool
}

var (
	errElsewhere = errors.New("it is not a server")
	// ErrFederated marks a server of another region or datacenter that
	// forwards requests to the wanted one.
	ErrFederated = fmt.Errorf("%w", errElsewhere)
)

// checkMembership returns errElsewhere unless the server belongs to the region
// or datacenter that wanted names. A federated server forwards the request, so
// an answer proves nothing until it is compared with the server's own peers.
func checkMembership(ctx context.Context, conn *serverrpc.Conn, wanted peersRequest) error {
	var own, theirs []string
	if err := conn.Call(ctx, "Status.Peers", peersRequest{AllowStale: true}, &own); err != nil {
		return err
	}
	wanted.AllowStale = true
	err := conn.Call(ctx, "Status.Peers", wanted, &theirs)
	if errors.As(err, new(serverrpc.ServerError)) {
		return errElsewhere // it answered for itself, so it failed to forward
	}
	if err != nil {
		return err
	}
	// The lists need only overlap, since a server may join between the calls.
	if len(own)+len(theirs) > 0 && !slices.ContainsFunc(own, func(peer string) bool { return slices.Contains(theirs, peer) }) {
		return ErrFederated
	}
	return nil
}
