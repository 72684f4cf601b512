package watch

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
)

// fake is a Consul agent that answers each path with the text that a test has set. Its
// texts have the shapes of releases that cannot be run here. Like Consul, it filters a
// list of instances for a token without rights, and does not refuse it.
type fake struct {
	t   *testing.T
	hub *Hub

	mu      sync.Mutex
	index   int
	changed chan struct{}
	replies map[string]string
	// reads holds, for each token, the names that it may read; "*" is all.
	reads map[string]string
}

const (
	matchPath     = "/v1/connect/intentions/match"
	authorizePath = "/v1/agent/connect/authorize"
	hang          = "hang"
)

func newFake(t *testing.T) *fake {
	t.Parallel()
	f := &fake{t: t, index: 1, changed: make(chan struct{}), reads: map[string]string{}, replies: map[string]string{
		"/v1/connect/intentions": "[]", matchPath: `{"web": null}`, authorizePath: `{"Reason": "Default behavior configured by ACLs"}`,
	}}
	f.chain("db", `"Service": "db", "Datacenter": "dc1"`)
	f.chain("web", `"Service": "web", "Datacenter": "dc1"`)
	f.set("/v1/health/connect/db", entries(instance(1, "")))
	server := httptest.NewServer(f)
	f.hub = NewHub(config.Consul{Endpoint: endpoint.Endpoint{Address: server.URL}}, func(string, error) {})
	t.Cleanup(func() {
		f.hub.Close()
		server.Close()
	})
	return f
}

func (f *fake) change(change func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change()
	f.index++
	close(f.changed)
	f.changed = make(chan struct{})
}

// set takes JSON, a status and a text, or hang.
func (f *fake) set(path, reply string) { f.change(func() { f.replies[path] = reply }) }

func (f *fake) chain(name, target string) {
	f.set("/v1/discovery-chain/"+name, `{"Chain": {"Protocol": "tcp", "StartNode": "n", "Nodes": {"n": {"Type": "resolver", "Resolver": {"Target": "t"}}}, "Targets": {"t": {`+target+`}}}}`)
}

func instance(port int, more string) string {
	return fmt.Sprintf(`{"Node": {"Address": "10.0.0.1"}, "Service": {"Port": %d %s}}`, port, more)
}

func entries(list ...string) string { return "[" + strings.Join(list, ",") + "]" }

func (f *fake) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	f.mu.Lock()
	if r.URL.Query().Get("index") == strconv.Itoa(f.index) || f.replies[r.URL.Path] == hang {
		changed := f.changed
		f.mu.Unlock()
		select {
		case <-changed:
		case <-r.Context().Done():
		}
		f.mu.Lock()
	}
	defer f.mu.Unlock()
	reads := cmp.Or(f.reads[r.Header.Get("X-Consul-Token")], "*")
	mayRead := func(name string) bool { return reads == "*" || strings.Contains(reads, name) }
	reply := cmp.Or(f.replies["*"], f.replies[r.URL.Path], "404 not found")
	switch {
	case f.replies["*"] != "", r.URL.Path == "/v1/acl/token/self" && f.replies[r.URL.Path] != "":
	case r.URL.Path == "/v1/acl/token/self" && reads == "*":
		reply = fmt.Sprintf(`{"ServiceIdentities": [{"ServiceName": %q}]}`, r.Header.Get("X-Consul-Token"))
	case r.URL.Path == "/v1/acl/token/self":
		reply = fmt.Sprintf(`{"Policies": [{"ID": %q}]}`, reads)
	case r.URL.Path == "/v1/internal/acl/authorize":
		var questions []consulapi.Question
		_ = json.Unmarshal(body, &questions) // the empty answer fails the test
		var answers []string
		for _, q := range questions {
			answers = append(answers, fmt.Sprintf(`{"Segment": %q, "Allow": %t}`, q.Segment, mayRead(q.Segment)))
		}
		reply = entries(answers...)
	case strings.HasPrefix(r.URL.Path, "/v1/health/") && reads != "*":
		reply = "[]"
	}
	w.Header().Set("X-Consul-Index", strconv.Itoa(f.index))
	if code, text, _ := strings.Cut(reply, " "); len(code) == 3 && code[0] >= '4' && code[0] <= '5' {
		status, _ := strconv.Atoi(code)
		http.Error(w, text, status)
	} else {
		_, _ = io.WriteString(w, reply)
	}
}

// task builds snapshots for the service web, as a feed would.
type task struct {
	*Watcher

	t    *testing.T
	last Result
}

func port(n uint16) address.Address { return address.Address{IP: address.Loopback, Port: n} }

// listening returns an inbound listener and these upstreams.
func listening(upstreams ...string) (l mesh.Listeners) {
	l.Inbound = &mesh.Inbound{Listen: port(1), To: port(2)}
	for i, name := range upstreams {
		l.Upstreams = append(l.Upstreams, mesh.Upstream{Listen: port(uint16(3 + i)), Destination: mesh.Destination{Name: name}})
	}
	return l
}

func (f *fake) task(token string, listeners mesh.Listeners) *task {
	return &task{t: f.t, Watcher: f.hub.Watch(Task{
		AllocID: "a1", Service: "web", Version: mesh.Version, Listeners: listeners,
		Check:      func(l mesh.Listeners) (mesh.Listeners, error) { return l, l.Check() },
		Credential: func() (issuer.Credential, error) { return issuer.Credential{Token: token}, nil },
	})}
}

// until builds at each change, until done accepts the result.
func (k *task) until(what string, done func(Result) bool) Result {
	k.t.Helper()
	for deadline := time.After(8 * time.Second); ; {
		if k.last = k.Build(identity.ServiceID("td.consul", "dc1", "web"), k.last.Snapshot); done(k.last) {
			return k.last
		}
		select {
		case <-k.Changed():
		case <-deadline:
			k.t.Fatalf("timed out waiting for %s, with %+v", what, k.last)
		}
	}
}

func (k *task) settled() Result {
	k.t.Helper()
	return k.until("a whole result", func(r Result) bool { return r.Refused != nil || r.Waiting == nil && !r.RoutesPending })
}

// says waits for a result that holds a text, as JSON or among its problems.
func (k *task) says(text string) Result {
	k.t.Helper()
	return k.until(text, func(r Result) bool { return strings.Contains(describe(r), text) })
}

func describe(r Result) string {
	snapshot, _ := json.Marshal(r.Snapshot)
	return fmt.Sprint(string(snapshot), r.Problems, r.Notices, r.Outage, r.Waiting)
}
