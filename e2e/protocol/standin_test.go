package protocol

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol/protocoltest"
)

// A standIn is a proxy for Consul that stores the kinds of entry which that
// Consul is too old for, and enforces their documented rules in Consul's words.
// It shares no code with the planner: protocols come from the discovery chains
// that the real Consul compiles.
//
// It is stricter than Consul in one case. Consul lets a service turn HTTP-like
// behind a tcp listener.
type standIn struct {
	kinds  []string
	consul *consul.Client
	proxy  http.Handler

	writing sync.Mutex
	store   protocoltest.Store
}

func newStandIn(agent *cluster.ConsulAgent, version cluster.Version) *standIn {
	s := &standIn{consul: agent.API, proxy: httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: agent.HTTPAddr})}
	if !version.AtLeast(1, 8) {
		s.kinds = append(s.kinds, consul.IngressGateway)
	}
	if !version.AtLeast(1, 9) {
		s.kinds = append(s.kinds, consul.ServiceIntentions)
	}
	return s
}

// guarded is what the rules read of an ingress-gateway or service-intentions entry.
type guarded struct {
	Kind, Name string
	Listeners  []consul.IngressListener
	Sources    []consul.SourceIntention
}

func (s *standIn) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if len(s.kinds) == 0 || !strings.HasPrefix(r.URL.Path, "/v1/config") {
		s.proxy.ServeHTTP(w, r)
		return
	}
	var entry guarded
	entry.Kind, entry.Name, _ = strings.Cut(strings.TrimPrefix(r.URL.Path, "/v1/config/"), "/")
	if r.Method == http.MethodPut {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(body))
		if err := json.Unmarshal(body, &entry); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
	}
	if protocoltest.IsWrite(r) {
		s.writing.Lock()
		defer s.writing.Unlock()
	}
	var err error
	switch ours := slices.Contains(s.kinds, entry.Kind); {
	case ours:
		if err = s.check(entry); err == nil {
			s.store.ServeHTTP(w, r)
		}
	case protocoltest.IsWrite(r):
		err = s.forwardWrite(w, r, entry)
	default:
		s.proxy.ServeHTTP(w, r)
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
	}
}

// forwardWrite lets Consul take a write, and takes it back if it breaks a rule of ours.
func (s *standIn) forwardWrite(w http.ResponseWriter, r *http.Request, entry guarded) error {
	stored := s.store.Dump()
	if len(stored) == 0 {
		s.proxy.ServeHTTP(w, r)
		return nil
	}
	path := "/v1/config/" + entry.Kind + "/" + entry.Name
	var before json.RawMessage
	if _, err := s.consul.Raw().Query(path, &before, nil); err != nil && !strings.Contains(err.Error(), "404") {
		return err
	}
	reply := httptest.NewRecorder()
	s.proxy.ServeHTTP(reply, r)

	for _, key := range slices.Sorted(maps.Keys(stored)) {
		var other guarded
		if err := json.Unmarshal([]byte(stored[key]), &other); err != nil {
			return err
		}
		if broken := s.check(other); broken != nil {
			var err error
			if before == nil {
				_, err = s.consul.Raw().Delete(path, nil)
			} else {
				_, err = s.consul.Raw().Write("/v1/config", before, nil, nil)
			}
			return errors.Join(broken, err)
		}
	}
	relay(w, reply)
	return nil
}

// relay sends a reply that was held back.
func relay(w http.ResponseWriter, reply *httptest.ResponseRecorder) {
	maps.Copy(w.Header(), reply.Header())
	w.WriteHeader(reply.Code)
	_, _ = reply.Body.WriteTo(w)
}

func (s *standIn) check(entry guarded) error {
	for _, l := range entry.Listeners {
		if err := s.checkListener(l); err != nil {
			return err
		}
	}
	for i, source := range entry.Sources {
		switch l7 := len(source.Permissions) > 0; {
		case l7 && source.Action != "":
			return refusalf("Sources[%d].Action must be omitted if Permissions are specified", i)
		case !l7 && source.Action != consul.IntentionActionAllow && source.Action != consul.IntentionActionDeny:
			return refusalf("Sources[%d].Action must be set to 'allow' or 'deny'", i)
		case l7:
			if p, err := s.protocolOf(entry.Name); err != nil || p == "tcp" {
				return cmp.Or(err, refusalf("service %q has protocol %q, which is incompatible with L7 intentions permissions", entry.Name, p))
			}
		}
	}
	return nil
}

func (s *standIn) checkListener(l consul.IngressListener) error {
	listening := strings.ToLower(cmp.Or(l.Protocol, "tcp"))
	if len(l.Services) == 0 {
		return refusalf("No service declared for listener with port %d", l.Port)
	}
	for _, service := range l.Services {
		switch tcp := listening == "tcp"; {
		case tcp && len(l.Services) > 1:
			return refusalf("Multiple services per listener are only supported for L7 protocols, 'http', 'grpc' and 'http2' (listener on port %d)", l.Port)
		case tcp && service.Name == "*":
			return refusalf("Wildcard service name is only valid for protocol = 'http' (listener on port %d)", l.Port)
		case tcp && len(service.Hosts) > 0:
			return refusalf("Associating hosts to a service is not supported for the tcp protocol (listener on port %d)", l.Port)
		case service.Name != "*":
			if p, err := s.protocolOf(service.Name); err != nil || p != listening {
				return cmp.Or(err, refusalf("service %q has protocol %q, which does not match defined listener protocol %q", service.Name, p, listening))
			}
		}
	}
	return nil
}

// refusalf is for Consul's wording, which Go's habits for errors do not govern.
func refusalf(format string, args ...any) error { return fmt.Errorf(format, args...) }

func (s *standIn) protocolOf(service string) (string, error) {
	var reply struct{ Chain struct{ Protocol string } }
	_, err := s.consul.Raw().Query("/v1/discovery-chain/"+service, &reply, nil)
	return reply.Chain.Protocol, err
}
