package proxy_test

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// setProtocol runs the manual's own command.
func (w *world) setProtocol(t *testing.T, service, protocol string) {
	t.Helper()
	backup := fmt.Sprintf("%s/backup-%s-%s.json", w.Dir, service, protocol)
	if out, err := w.ConsulAgent.Command(t, w.PluginBinary(t), "protocol", "set", "-apply", "-backup", backup, service, protocol).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
}

// serveHTTP puts a program within the test behind a proxy-only task, whose rules come through link.
func (w *world) serveHTTP(t *testing.T, r consul.AgentServiceRegistration, handle http.HandlerFunc, rest string) service {
	t.Helper()
	s := service{program: meshtest.ServeHTTP(t, testkit.Listen(t), handle), port: cluster.FreePort(t)}
	s.Task, r.Port = w.runProxy(t, w.servers, cmp.Or(r.ID, r.Name), r.Name, inbound(s.port, s.program.Port()), rest), s.port
	register(t, w.Consul, r)
	return s
}

// permit gives an intention the permissions that Consul 1.7.3 cannot store.
func (w *world) permit(t *testing.T, from, to string, permissions ...*consul.IntentionPermission) {
	w.permitted.Store([2]string{from, to}, permissions)
	w.intend(t, from, to, deny)
}

// addPermissions answers as Consul does from 1.9, where such an intention has no Action.
func (w *world) addPermissions(out http.ResponseWriter, r *http.Request, next http.Handler) {
	if r.URL.Path != "/v1/connect/intentions/match" {
		next.ServeHTTP(out, r)
		return
	}
	r.Header.Del("Accept-Encoding")
	reply := httptest.NewRecorder()
	next.ServeHTTP(reply, r)
	var matches map[string][]*consul.Intention
	body := reply.Body.Bytes()
	if json.Unmarshal(body, &matches) == nil {
		for _, intention := range matches[r.URL.Query().Get("name")] {
			if permissions, set := w.permitted.Load([2]string{intention.SourceName, intention.DestinationName}); set {
				intention.Action, intention.Permissions = "", permissions.([]*consul.IntentionPermission)
				body, _ = json.Marshal(matches) // it was JSON
			}
		}
	}
	maps.Copy(out.Header(), reply.Header())
	out.Header().Del("Content-Length")
	out.WriteHeader(reply.Code)
	_, _ = out.Write(body) // the plugin asks again
}

// fromManual returns the blocks of one language in the page on HTTP.
func fromManual(t *testing.T, language string) (blocks []string) {
	page, err := os.ReadFile("../../docs/http.md")
	testkit.Must(t, err)
	for _, found := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllStringSubmatch(string(page), -1) {
		blocks = append(blocks, found[1])
	}
	return blocks
}

func wantReply(t *testing.T, reply meshtest.Reply, start string) {
	t.Helper()
	if !strings.HasPrefix(reply.String(), start) {
		t.Errorf("got %.500s, want %s", reply, start)
	}
}

func waitReply(t *testing.T, client *meshtest.Client, line, part string, headers ...string) {
	t.Helper()
	cluster.Eventually(t, line+" to get "+part, func() error {
		if reply := client.Do(line, headers...); !strings.Contains(reply.String(), part) {
			return errors.New(reply.String())
		}
		return nil
	})
}

func (w *world) scrape(t *testing.T) string {
	reply := meshtest.TCP(w.metrics).HTTP(t, false).Do("GET /metrics")
	testkit.Must(t, reply.Err)
	return reply.Body
}

func (w *world) canary(t *testing.T) {
	w.intend(t, "shopper", "shop", allow)
	var tasks []*cluster.Task
	for name, version := range map[string]string{"stable": "1", "canary": "2"} {
		tasks = append(tasks, w.serveHTTP(t, consul.AgentServiceRegistration{Name: "shop", ID: name, Meta: map[string]string{"version": version}},
			func(out http.ResponseWriter, r *http.Request) {
				fmt.Fprint(out, name, " ", r.RequestURI, " ", r.Header.Get("X-Forwarded-Client-Cert"))
			}, "").Task)
	}
	caller, dial := w.call(t, w.servers, "shopper", "shop", "")
	once := dial.HTTP(t, false)
	once.DisableKeepAlives = true
	waitReply(t, once, "GET /", "forged", "X-Forwarded-Client-Cert: forged")

	t.Log("the protocol changes under running tasks")
	w.setProtocol(t, "shop", "http")
	for _, task := range append(tasks, caller) {
		cluster.Until(t, "the new protocol", func() bool {
			out, _ := w.leaf(t, task, "status", "-json")
			return strings.Contains(out, `"protocol": "http"`)
		})
	}
	client := dial.HTTP(t, false)
	waitReply(t, client, "GET /", ";URI="+w.ca.ID("shopper"), "X-Forwarded-Client-Cert: forged")

	for _, entry := range fromManual(t, "hcl") {
		w.configure(t, "%s", entry)
	}
	cluster.Until(t, "testers to get the canary", func() bool { return client.Tally(t, 20, "GET /", "X-Tester: 1")["canary"] == 20 })
	if got := client.Tally(t, 1000, "POST /"); got["canary"] < 45 || got["canary"] > 165 || got["canary"]+got["stable"] != 1000 {
		t.Errorf("the requests were answered by %v, want a tenth by the canary", got)
	}
	out, _ := w.leaf(t, caller, "status")
	wantText(t, out, "Protocol = http", "Route = header X-Tester present -> canary.shop@dc1", `-> 90% stable.shop@dc1; 10% canary.shop@dc1`, "2xx; 0 denied, 0 failed")

	w.configure(t, `{"Kind": "service-router", "Name": "shop", "Routes": [
		{"Match": {"HTTP": {"PathPrefix": "/v2/", "Methods": ["PUT"]}}, "Destination": {"ServiceSubset": "canary", "PrefixRewrite": "/"}},
		{"Match": {"HTTP": {"PathRegex": "/[0-9]+", "QueryParam": [{"Name": "v", "Exact": "2"}]}}, "Destination": {"ServiceSubset": "canary"}},
		{"Destination": {"ServiceSubset": "stable"}}]}`)
	waitReply(t, client, "PUT /v2/a%2Fb?c", "canary /a%2Fb?c ")
	for line, want := range map[string]string{"GET /v2/a": "200 stable /v2/a ", "GET /12?v=2": "200 canary", "GET /12a?v=2": "200 stable", "GET /12?v=1": "200 stable"} {
		wantReply(t, client.Do(line), want)
	}
	if dials := client.Dials.Load(); dials != 1 {
		t.Errorf("the client made %d connections, want one", dials)
	}
	const labels = `service="shopper",listener="upstream",upstream="shop"`
	wantText(t, w.scrape(t), labels+`,class="5xx"} 0`, labels+`,class="2xx"} 1`, labels+`,le="60"} 1`)

	t.Log("an upstream can ask for TCP, and Consul then leaves the router out")
	asTCP := "upstreams {\ndestination_name = \"shop\"\nlocal_bind_port = 9000\nconfig { protocol = \"tcp\" }\n}"
	proxy := w.runGroup(t, w.agent, "as-tcp", sidecar("as-tcp", asTCP, "")+script("app", "sleep 600", "")).Task(t, "connect-proxy-as-tcp")
	proxy.WaitRunning(t)
	if out, _ = w.leaf(t, proxy, "status"); strings.Contains(out, "Route") || !strings.Contains(out, "stable.shop@dc1") {
		t.Errorf("want no route, and the default subset, in:\n%s", out)
	}

	w.setProtocol(t, "shop", "tcp")
	waitReply(t, once, "GET /", "forged", "X-Forwarded-Client-Cert: forged")
	wantNoRestart(t, append(tasks, caller)...)
}

// The service has a sidecar in bridge mode, and the manual's intention.
func (w *world) permissions(t *testing.T) {
	var entry consul.ServiceIntentionsConfigEntry
	testkit.Must(t, json.Unmarshal([]byte(fromManual(t, "json")[0]), &entry))
	w.permit(t, "storefront", "till", entry.Sources[0].Permissions...)
	w.setProtocol(t, "till", "http")
	proxy := w.runGroup(t, w.servers, "till", sidecar("till", "", "")+script("app", "exec @BIN@/plain -http -name till -listen 127.0.0.1:8080", "")).Task(t, "connect-proxy-till")
	w.waitHealthy(t, "till", 1)
	_, dial := w.call(t, w.agent, "storefront", "till", "")
	client := dial.HTTP(t, false)
	waitReply(t, client, "GET /x/../api/%61", "200 till /api/a By="+w.ca.ID("till"))
	for _, line := range []string{"GET /api/admin", "GET /api//admin", "GET /api/../other", "GET /api/..%2Fother", "DELETE /api/a"} {
		wantReply(t, client.Do(line), "403 RBAC: access denied")
	}
	proxy.WaitLog(t, "GET /api/admin: permission 1 of the intention storefront -> till denies it", 1)
	out, _ := w.leaf(t, proxy, "status")
	wantText(t, out, `Permission = allow GET or POST, path starting with "/api/"`, "5 4xx; 5 denied")
	wantText(t, w.scrape(t), `service="till",listener="inbound",upstream="",result="denied"} 5`)

	w.permit(t, "storefront", "till", &consul.IntentionPermission{Action: allow, JWT: &consul.IntentionJWTRequirement{Providers: []*consul.IntentionJWTProvider{{Name: "okta"}}}})
	proxy.WaitEvent(t, "Permission 1 of the intention storefront -> till requires a JWT")
	wantReply(t, client.Do("GET /api/a"), "403")
}

// pause is a stream that is silent for a while.
func pause(d time.Duration) http.HandlerFunc {
	return func(out http.ResponseWriter, r *http.Request) {
		fmt.Fprint(out, "before ")
		if http.NewResponseController(out).Flush() == nil && wait.Sleep(r.Context(), d) {
			fmt.Fprint(out, "after")
		}
	}
}

func (w *world) timeoutsAndRetries(t *testing.T) {
	const envoysTimeout = 15 * time.Second
	w.intend(t, "impatient", "slow", allow)
	w.setProtocol(t, "slow", "http")
	w.configure(t, `{"Kind": "service-router", "Name": "slow", "Routes": [
		{"Match": {"HTTP": {"PathExact": "/stated"}}, "Destination": {"RequestTimeout": "1s"}},
		{"Match": {"HTTP": {"PathExact": "/retried"}}, "Destination": {"NumRetries": 2, "RetryOnStatusCodes": [409]}}]}`)
	var conflicts atomic.Int64
	w.serveHTTP(t, consul.AgentServiceRegistration{Name: "slow"}, func(out http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/stated":
			<-r.Context().Done()
		case "/stream":
			pause(envoysTimeout+2*time.Second)(out, r)
		case "/broken":
			out.WriteHeader(http.StatusInternalServerError)
		default:
			out.WriteHeader(http.StatusConflict)
			fmt.Fprint(out, conflicts.Add(1))
		}
	}, "")
	caller, dial := w.call(t, w.agent, "impatient", "slow", "")
	client := dial.HTTP(t, false)
	waitReply(t, client, "GET /stated", "504 no whole response within the request timeout of 1s (nomad-driver-leaf, outbound proxy of impatient)")
	wantReply(t, client.Do("POST /other"), "409 1")
	wantReply(t, client.Do("POST /retried"), "409 4")
	client.Tally(t, 5, "GET /broken")
	caller.WaitLog(t, "ejected impatient -> slow", 1)
	wantReply(t, client.Do("GET /stream"), "200 before after")
}

func (w *world) rollingHTTP(t *testing.T) {
	w.intend(t, "browser", "site", allow)
	w.setProtocol(t, "site", "http")
	old := w.replicas(t, "site", "old", true).Tasks(t, "app", 3)
	w.waitHealthy(t, "site", 3)
	_, dial := w.call(t, w.agent, "browser", "site", "")
	client := dial.HTTP(t, false)
	waitReply(t, client, "GET /", "200 old")

	var wg sync.WaitGroup
	done := make(chan struct{})
	defer wg.Wait()
	defer close(done)
	for _, line := range []string{"GET /", "POST /"} {
		wg.Go(func() {
			for !wait.Closed(done) && !t.Failed() && wait.Sleep(t.Context(), 10*time.Millisecond) {
				wantReply(t, client.Do(line), "200")
			}
		})
	}
	w.replicas(t, "site", "new", true)
	w.waitReplaced(t, "site", old)
	wantReply(t, client.Do("GET /"), "200 new")
}
