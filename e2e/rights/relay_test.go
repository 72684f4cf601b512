package rights

import (
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// relay caches leaves as an agent does from Consul 1.16: by service alone. It
// passes a request on, with its token, only if it holds nothing above the
// request's index.
type relay struct {
	mu       sync.Mutex
	leaves   map[string]*httptest.ResponseRecorder
	requests []string
}

func (l *relay) intercept(w http.ResponseWriter, r *http.Request, next http.Handler) {
	l.record(r)
	service, forLeaf := strings.CutPrefix(r.URL.Path, "/v1/agent/connect/ca/leaf/")
	if !forLeaf {
		next.ServeHTTP(w, r)
		return
	}
	l.mu.Lock()
	reply := l.leaves[service]
	l.mu.Unlock()
	if reply == nil || indexOf(reply) <= number(r.URL.Query().Get("index")) {
		reply = httptest.NewRecorder()
		r.Header.Del("Accept-Encoding") // so that any client can read the copy
		next.ServeHTTP(reply, r)
		l.keep(service, reply)
	}
	maps.Copy(w.Header(), reply.Header())
	w.Header().Set("X-Consul-Default-ACL-Policy", "deny") // by which the plugin tells a newer agent
	w.WriteHeader(reply.Code)
	_, _ = w.Write(reply.Body.Bytes())
}

func (l *relay) keep(service string, reply *httptest.ResponseRecorder) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if held := l.leaves[service]; reply.Code == http.StatusOK && (held == nil || indexOf(reply) > indexOf(held)) {
		l.leaves[service] = reply
	}
}

// record leaves out what the plugin sends whether or not it has tasks: the watch
// of the roots, and its own anonymous check of the agent's ACLs.
func (l *relay) record(r *http.Request) {
	watch := r.URL.Path == "/v1/connect/ca/roots" && r.URL.Query().Has("wait")
	ownCheck := r.URL.Path == "/v1/internal/acl/authorize" && r.Header.Get("X-Consul-Token") == "anonymous"
	if !watch && !ownCheck {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.requests = append(l.requests, r.URL.Path)
	}
}

// during returns the paths that were requested while work ran.
func (l *relay) during(work func()) []string {
	l.mu.Lock()
	l.requests = nil
	l.mu.Unlock()
	work()
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.requests)
}

func indexOf(reply *httptest.ResponseRecorder) uint64 {
	return number(reply.Header().Get("X-Consul-Index"))
}

func number(text string) uint64 {
	n, _ := strconv.ParseUint(text, 10, 64) // 0 if absent
	return n
}
