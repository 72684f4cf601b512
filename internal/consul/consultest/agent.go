package consultest

import (
	"encoding/json"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/consul/api"
	"golang.org/x/time/rate"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// Agent serves the parts of a Consul agent's HTTP API that the driver uses.
type Agent struct {
	CA *CA
	// Addr is the listener's address, which is host:port unless it is a socket.
	Addr string

	t testing.TB

	mu            sync.Mutex
	faults        Faults
	faultsChanged chan struct{}
	limiter       *rate.Limiter
	tokens        map[string][]string // nil while ACLs are off
	cache         map[cacheKey]*cacheEntry
	release       Release
	rotationDelay func() time.Duration
	members       []api.AgentMember
	catalog       []api.CatalogService
	requests      []Request
	open, peak    int
}

// Request is one HTTP request that the agent received.
type Request struct {
	Path  string
	Query url.Values
	Token string
}

// NewAgent starts an agent with a new CA on a loopback port, and ends it with t.
func NewAgent(t testing.TB) *Agent { return NewAgentOn(t, testkit.Listen(t)) }

// NewAgentOn is NewAgent on any listener, such as one for TLS or a Unix socket.
func NewAgentOn(t testing.TB, listener net.Listener) *Agent {
	a := &Agent{
		CA: NewCA(t), Addr: listener.Addr().String(), t: t,
		faultsChanged: make(chan struct{}),
		cache:         map[cacheKey]*cacheEntry{},
		release:       Consul116,
		rotationDelay: func() time.Duration { return 0 },
		members:       []api.AgentMember{{Name: "client", Addr: "127.0.0.1", Status: 1, Tags: map[string]string{"role": "node", "dc": Datacenter}}},
	}
	mux := http.NewServeMux()
	mux.HandleFunc("GET /v1/connect/ca/roots", a.serveRoots)
	mux.HandleFunc("GET /v1/agent/connect/ca/leaf/{service}", a.serveLeaf)
	mux.HandleFunc("POST /v1/internal/acl/authorize", a.serveAuthorize)
	mux.HandleFunc("GET /v1/acl/token/self", a.serveOwnToken)
	mux.HandleFunc("GET /v1/agent/members", a.serveMembers)
	mux.HandleFunc("GET /v1/catalog/service/{service}", a.serveCatalog)
	mux.HandleFunc("GET /v1/catalog/datacenters", func(w http.ResponseWriter, _ *http.Request) {
		writeJSON(w, 0, []string{Datacenter, "another"}, "")
	})
	server := &http.Server{
		Handler:           a.intercept(mux),
		ReadHeaderTimeout: time.Minute,
		ErrorLog:          log.New(io.Discard, "", 0), // tests fail handshakes on purpose
		ConnState: func(_ net.Conn, state http.ConnState) {
			a.countConnection(map[http.ConnState]int{http.StateNew: 1, http.StateClosed: -1}[state])
		},
	}
	serve(t, func() { _ = server.Serve(listener) }, func() { _ = server.Close() })
	return a
}

func serve(t testing.TB, run, stop func()) {
	var wg sync.WaitGroup
	wg.Go(run)
	t.Cleanup(func() {
		stop()
		wg.Wait()
	})
}

// Requests returns those whose path holds part, oldest first.
func (a *Agent) Requests(part string) []Request {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(a.requests), func(r Request) bool { return !strings.Contains(r.Path, part) })
}

// PeakConnections returns the most that were ever open at once to the agent,
// counting also each RPC call that one of its servers was answering.
func (a *Agent) PeakConnections() int {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.peak
}

func (a *Agent) countConnection(change int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.open += change
	a.peak = max(a.peak, a.open)
}

func (a *Agent) intercept(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		a.mu.Lock()
		a.requests = append(a.requests, Request{Path: r.URL.Path, Query: r.URL.Query(), Token: tokenOf(r)})
		faults := a.faults
		if a.release.namesDefaultPolicy {
			w.Header().Set("X-Consul-Default-ACL-Policy", map[bool]string{true: "allow", false: "deny"}[a.tokens == nil])
		}
		a.mu.Unlock()
		switch {
		case faults.Silent:
			_, _ = io.Copy(io.Discard, r.Body) // net/http notices a hang-up only after the body
			<-r.Context().Done()
		case faults.TooManyRequests:
			http.Error(w, "Your IP is issuing too many concurrent connections, please rate limit your calls", http.StatusTooManyRequests)
		default:
			next.ServeHTTP(w, r)
		}
	})
}

func tokenOf(r *http.Request) string { return r.Header.Get("X-Consul-Token") }

// blockingQuery returns the request's index and wait.
func blockingQuery(r *http.Request) (index uint64, wait time.Duration) {
	index, _ = strconv.ParseUint(r.URL.Query().Get("index"), 10, 64)
	wait, err := time.ParseDuration(r.URL.Query().Get("wait"))
	if err != nil {
		wait = 5 * time.Minute
	}
	return index, wait
}

func (a *Agent) serveRoots(w http.ResponseWriter, r *http.Request) {
	index, wait := blockingQuery(r)
	state, changed := a.CA.watch()
	faults, faultsChanged := a.currentFaults()
	if index >= state.rootsIndex && !faults.ConnectOff && faults.readError(r) == nil {
		select {
		case <-r.Context().Done():
			return
		case <-time.After(wait):
		case <-faultsChanged:
		case <-changed:
			// The watch in flight during a restore returns the old data.
			if now := a.CA.Snapshot(); now.rootsIndex > index {
				state = now
			}
		}
		faults, _ = a.currentFaults()
	}

	type root struct {
		RootCert, SigningKeyID string
		IntermediateCerts      []string
		Active                 bool
	}
	reply := struct {
		TrustDomain string
		Roots       []root
	}{TrustDomain: state.trustDomain}
	switch {
	case faults.ConnectOff:
		writeError(w, errConnectOff)
		return
	case faults.readError(r) != nil:
		writeError(w, faults.readError(r))
		return
	case !faults.EmptyRoots:
		for _, listed := range state.listRoots() {
			reply.Roots = append(reply.Roots, root{listed.PEM, listed.SigningKeyID, listed.Intermediates, listed.Active})
		}
	}
	writeJSON(w, state.rootsIndex, reply, faults.RootsReply)
}

func writeError(w http.ResponseWriter, err error) {
	status := http.StatusInternalServerError
	if errors.Is(err, errDenied) || errors.Is(err, errUnknownToken) {
		status = http.StatusForbidden
	}
	http.Error(w, err.Error(), status)
}

func writeJSON(w http.ResponseWriter, index uint64, reply any, fault ReplyFault) {
	body, err := json.Marshal(reply)
	if err != nil {
		writeError(w, err)
		return
	}
	w.Header().Set("X-Consul-Index", strconv.FormatUint(index, 10))
	w.Header().Set("X-Consul-LastContact", "0")
	w.Header().Set("X-Consul-KnownLeader", "true")
	switch fault {
	case CutShort:
		w.Header().Set("Content-Length", strconv.Itoa(len(body)))
		body = body[:len(body)/2]
	case Oversized:
		body = append(body, strings.Repeat(" ", 8<<20)...)
	case NotJSON:
		body = []byte("<html><body>Please sign in</body></html>")
	}
	_, _ = w.Write(body)
}
