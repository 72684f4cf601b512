package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const httpConnections = 32

var (
	// HAProxy's time divided by 0.6 is 0.6 of its requests a second.
	getTime     = measure{fmt.Sprintf("Time for each GET through both proxies, on %d connections", httpConnections), "µs", []goal{{[]contender{leafProxy}, haproxy.name, 1 / 0.6}}}
	postTime    = measure{"The same for each POST of 512 bytes", "µs", nil}
	latency     = measure{"Time for each GET on one connection", "µs", nil}
	httpMemory  = measure{"Private memory of the service's proxy after those requests", "MiB", nil}
	wrkRate     = regexp.MustCompile(`Requests/sec:\s+([0-9.]+)`)
	wrkFailures = regexp.MustCompile(`(Non-2xx|Socket errors).*`)
)

// http has a rule by path in force at each contender's inbound side but Envoy's, which gets its rules from Consul itself.
func (b *bench) http(t cluster.TB) {
	need(t, "wrk", "haproxy")
	a := b.newArena(t)
	link := cluster.NewHTTPProxy(t, a.ConsulAgent.HTTPAddr)
	link.Intercept(withPermissions)
	a.addClient(t, leafServers, cluster.NomadConfig{Plugin: fmt.Sprintf("consul { address = %q }", link.Addr)})
	defaults := a.WriteFile(t, "defaults.json", `{"Kind": "proxy-defaults", "Name": "global", "Config": {"protocol": "http"}}`)
	testkit.Must(t, a.ConsulAgent.Command(t, cluster.ConsulBinary(t), "config", "write", defaults).Run())
	post := a.WriteFile(t, "post.lua", `wrk.method = "POST"; wrk.body = string.rep("x", 512)`)
	body := strings.Repeat("x", 512)
	program := meshtest.ServeHTTP(t, testkit.Listen(t), func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body) // wrk reports a failure
		fmt.Fprint(w, body)
	})

	b.interleave(withEnvoy(leafProxy, haproxy, noProxy), func(c contender) {
		within(t, func(t cluster.TB) {
			pair := a.startPair(t, c, pairSpec{program: program.Addr().String(), memory: smallProxy, http: true})
			client := pair.dial.HTTP(t, false)
			cluster.Eventually(t, "the rule to be in force at "+c.name, func() error {
				if allowed, denied := client.Do("GET /api/a"), client.Do("GET /admin"); allowed.Body != body || c != noProxy && c != envoy && denied.Status != http.StatusForbidden {
					return errors.New(allowed.String() + " and " + denied.String())
				}
				return nil
			})
			a.wrk(t, latency, c, pair, "-c1")
			a.wrk(t, getTime, c, pair, fmt.Sprint("-c", httpConnections))
			a.wrk(t, postTime, c, pair, fmt.Sprint("-c", httpConnections), "-s", post)
			if pair.inbound != nil {
				b.report.add(t, httpMemory, c.name, a.memory(t, pair))
			}
		})
	})
}

// withPermissions gives every service an intention that Consul 1.7 cannot store.
func withPermissions(w http.ResponseWriter, r *http.Request, next http.Handler) {
	if r.URL.Path != "/v1/connect/intentions/match" {
		next.ServeHTTP(w, r)
		return
	}
	name := r.URL.Query().Get("name")
	_ = json.NewEncoder(w).Encode(map[string][]consul.Intention{name: {{ // the plugin asks again
		SourceNS: "default", SourceName: "caller", DestinationName: name, Permissions: []*consul.IntentionPermission{
			{Action: consul.IntentionActionAllow, HTTP: &consul.IntentionHTTPPermission{PathPrefix: "/api/"}},
			{Action: consul.IntentionActionDeny, HTTP: &consul.IntentionHTTPPermission{PathPrefix: "/"}},
		},
	}}})
}

func (a *arena) wrk(t cluster.TB, m measure, c contender, pair proxyPair, flags ...string) {
	out, err := a.ConsulAgent.Command(t, append([]string{"wrk", "-t1", "-d3s", "http://" + pair.address + "/api/a"}, flags...)...).CombinedOutput()
	rate := wrkRate.FindSubmatch(out)
	if err != nil || rate == nil || wrkFailures.Match(out) {
		t.Fatalf("wrk through %s: %v\n%s", c.name, err, out)
	}
	perSecond, err := strconv.ParseFloat(string(rate[1]), 64)
	testkit.Must(t, err)
	a.bench.report.add(t, m, c.name, 1e6/perSecond)
}
