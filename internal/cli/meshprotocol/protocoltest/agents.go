package protocoltest

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
)

// An Interceptor answers a request itself, or hands it to next.
type Interceptor func(w http.ResponseWriter, r *http.Request, next http.Handler)

// A Gate is a handler that a test can put faults in front of.
type Gate struct {
	Next http.Handler

	mu        sync.Mutex
	intercept Interceptor
}

// Intercept passes every later request through f; nil ends that.
func (g *Gate) Intercept(f Interceptor) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.intercept = f
}

func (g *Gate) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	g.mu.Lock()
	intercept := g.intercept
	g.mu.Unlock()
	if intercept == nil {
		g.Next.ServeHTTP(w, r)
		return
	}
	intercept(w, r, g.Next)
}

// IsWrite reports whether a request writes or deletes a config entry.
func IsWrite(r *http.Request) bool {
	return r.Method != http.MethodGet && strings.HasPrefix(r.URL.Path, "/v1/config")
}

// Agents is a recent Consul and a Nomad at one address, both without ACLs, with
// an empty catalog and no jobs.
type Agents struct {
	Store
	Gate
	URL string

	answers sync.Map
}

// StartAgents serves on loopback until the test ends.
func StartAgents(t testing.TB) *Agents {
	t.Helper()
	a := &Agents{}
	a.Next = http.HandlerFunc(a.serve)
	a.Answer("/v1/agent/self", `{"Config": {"Datacenter": "dc1"}}`)
	a.Answer("/v1/connect/ca/roots", `{"TrustDomain": "11111111-2222-3333-4444-555555555555.consul"}`)
	a.Answer("/v1/catalog/datacenters", `["dc1"]`)
	a.Answer("/v1/catalog/services", `{}`)
	a.Answer("/v1/regions", `["global"]`)
	a.Answer("/v1/jobs", `[]`)
	server := httptest.NewServer(&a.Gate)
	t.Cleanup(server.Close)
	a.URL = server.URL
	return a
}

// Answer sets the JSON that a path returns. A path may end in "?dc=NAME" or
// "?region=NAME" to answer only for that place.
func (a *Agents) Answer(path, reply string) { a.answers.Store(path, reply) }

func (a *Agents) serve(w http.ResponseWriter, r *http.Request) {
	path, query := r.URL.Path, r.URL.Query()
	for _, key := range []string{path + "?dc=" + query.Get("dc"), path + "?region=" + query.Get("region"), path} {
		if reply, ok := a.answers.Load(key); ok {
			Reply(w, json.RawMessage(fmt.Sprint(reply)))
			return
		}
	}
	switch {
	case strings.HasPrefix(path, "/v1/config"):
		a.Store.ServeHTTP(w, r)
	case path == "/v1/acl/token/self":
		http.Error(w, "ACL support disabled", http.StatusUnauthorized)
	default:
		http.NotFound(w, r)
	}
}
