package watch

import (
	"encoding/json"
	"fmt"
	"net/textproto"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/httprule"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// httpChain starts at the node "start". Its other nodes are the resolvers "a" and "b".
func (f *fake) httpChain(name, nodes string) {
	f.set("/v1/discovery-chain/"+name, `{"Chain": {"Protocol": "http", "StartNode": "start", "Nodes": {`+nodes+`,
		"a": {"Type": "resolver", "Resolver": {"Target": "a", "ConnectTimeout": "1s", "RequestTimeout": "9s"}, "LoadBalancer": {"Policy": "least_request"}},
		"b": {"Type": "resolver", "Resolver": {"Target": "b"}, "LoadBalancer": {"Policy": "maglev"}}},
		"Targets": {"a": {"Service": "db", "Datacenter": "dc1"}, "b": {"Service": "db", "ServiceSubset": "b", "Datacenter": "dc1"}}}}`)
}

const plainResolver = `"start": {"Type": "resolver", "Resolver": {"Target": "a", "RequestTimeout": "2s"}}`

func oneRoute(match, destination string) string {
	return `"start": {"Type": "router", "Routes": [{"NextNode": "a", "Definition": {"Match": {"HTTP": {` + match + `}}, "Destination": {` + destination + `}}}]}`
}

func wantJSON[T any](t *testing.T, value T, want string) {
	t.Helper()
	got, err := json.Marshal(value)
	if testkit.Must(t, err); string(got) != strings.NewReplacer("\n", "", "\t", "").Replace(want) {
		t.Errorf("got %s\nwant %s", got, want)
	}
}

func TestPermissionsBecomeRules(t *testing.T) {
	f := newFake(t)
	f.httpChain("web", plainResolver)
	f.set(matchPath, `{"web": [{"SourceNS": "default", "SourceName": "a", "DestinationName": "web", "Precedence": 9, "Permissions": [
		{"Action": "allow", "HTTP": {"PathPrefix": "/jwt"}, "JWT": {"Providers": [{"Name": "okta"}]}},
		{"Action": "allow", "HTTP": {"PathRegex": "/(?=a)", "Methods": ["PUT"]}},
		{"Action": "allow", "HTTP": {"PathExact": "/later", "Header": [{"Name": "a", "FromALaterRelease": "b"}]}},
		{"Action": "deny", "HTTP": {"Header": [{"Name": "x-role", "Contains": "ROOT", "IgnoreCase": true}]}},
		{"Action": "allow", "HTTP": {"PathRegex": "/[a-z]+", "Header": [{"Name": "Host", "Suffix": ".internal"}, {"Name": "x-debug", "Present": true, "Invert": true}]}}
	]}, {"SourceNS": "default", "SourceName": "jwt", "DestinationName": "web", "JWT": {"Providers": [{"Name": "okta"}]}, "Permissions": [{"Action": "allow"}]}]}`)
	k := f.task("a", listening())
	r := k.settled()
	for request, want := range map[string]bool{"GET /a": true, "GET /a1": false, "GET /jwt": false, "PUT /a": false, "GET /later": false, "GET /a X-Role": false, "GET /a X-Debug": false} {
		words := append(strings.Fields(request), "X-Other")
		judged := &httprule.Request{Method: words[0], Path: words[1], Host: "web.internal", Header: textproto.MIMEHeader{words[2]: {"a root"}}}
		if got := r.Snapshot.AuthorizeRequest(identity.ID{Namespace: "default", Service: "a"}, judged); got.Allowed != want {
			t.Errorf("%s: got %+v", request, got)
		}
	}
	if r.Snapshot.AuthorizeSome(identity.ID{Namespace: "default", Service: "jwt"}).Allowed || r.Snapshot.Protocol != "http" || len(r.Notices) != 4 {
		t.Errorf("got %s", describe(r))
	}
	k.says("Permission 1 of the intention a -> web requires a JWT, which this proxy cannot check, so it denies")
	k.says("Permission 2 of the intention a -> web has the regular expression")
}

func TestChainBecomesRules(t *testing.T) {
	f := newFake(t)
	f.httpChain("db", `"start": {"Type": "router", "Routes": [
		{"NextNode": "split", "Definition": {
			"Match": {"HTTP": {"PathPrefix": "/v1", "CaseInsensitive": true, "Methods": ["GET"], "Header": [{"Name": "x-a", "Regex": "b"}], "QueryParam": [{"Name": "c", "Present": true}]}},
			"Destination": {"PrefixRewrite": "/", "RequestTimeout": 3000000000, "IdleTimeout": "-1s", "RetryOnConnectFailure": true, "RetryOn": ["reset"], "RetryOnStatusCodes": [418],
				"RequestHeaders": {"Set": {"x-b": "c"}, "Remove": ["x-c"]}}}},
		{"NextNode": "a", "Definition": {"Match": {"HTTP": {"PathPrefix": "/"}}, "Destination": {"NumRetries": 3}}}]},
		"split": {"Type": "splitter", "Splits": [
			{"Weight": 0, "NextNode": "none"}, {"Weight": 99.71, "NextNode": "a"}, {"Weight": 0.29, "NextNode": "b", "Definition": {"ResponseHeaders": {"Add": {"canary": "1"}}}}],
			"LoadBalancer": {"Policy": "maglev", "HashPolicies": [{"Field": "cookie", "FieldValue": "s", "CookieConfig": {"TTL": 1000000000}, "Terminal": true}, {"SourceIP": true}]}}`)
	k := f.task("a", listening("db"))
	route := k.settled().Snapshot.Routes[0]
	wantJSON(t, route.Rules, `[{
		"match":{"path":{"prefix":"/v1","ignore_case":true},"methods":["GET"],"headers":[{"name":"X-A","regex":"^(?:b)$"}],"query":[{"name":"c"}]},
		"prefix_rewrite":"/","timeouts":{"request_ns":3000000000},"retry":{"count":1,"on":["reset","connect-failure"],"statuses":[418]},
		"hash":[{"cookie":"s","set_cookie":true,"cookie_ttl_ns":1000000000,"terminal":true},{"source_ip":true}],
		"headers":{"request":{"remove":["X-C"],"set":{"X-B":"c"}}},
		"splits":[{"weight":9971,"resolver":0},{"weight":29,"resolver":1,"headers":{"response":{"add":{"Canary":"1"}}}}]},
		{"match":{"path":{"prefix":"/"}},"splits":[{"weight":10000,"resolver":0}]}]`)
	var resolvers []string
	for _, r := range route.Resolvers {
		resolvers = append(resolvers, fmt.Sprint(r.Balancing, " ", r.ConnectTimeout, " ", r.Targets[0].Name, r.Targets[0].Instances))
	}
	wantJSON(t, resolvers, `["least_connections 1s db@dc1[{10.0.0.1:1 1}]","hash 0s b.db@dc1[{10.0.0.1:1 1}]"]`)

	t.Log("a resolver's own timeout counts only where the chain starts with it")
	f.httpChain("db", plainResolver)
	k.says(`"rules":[{"timeouts":{"request_ns":2000000000}`)

	t.Log("a new plugin keeps the instances of a route while Consul cannot list them")
	f.set("/v1/health/connect/db", "500 No cluster leader")
	k.Close()
	next := f.task("b", listening("db"))
	next.last = k.last
	if got := describe(next.settled()); !strings.Contains(got, "10.0.0.1:1") {
		t.Errorf("got %s", got)
	}
}

func TestRouteThatCannotBeHonouredIsRefusedByName(t *testing.T) {
	f := newFake(t)
	k := f.task("a", listening("db"))
	for want, nodes := range map[string]string{
		"route 1 of its service-router: the regular expression": oneRoute(`"PathRegex": "(?!a)"`, ""),
		`PrefixRewrite = "a b" is not`:                          oneRoute(`"PathPrefix": "/"`, `"PrefixRewrite": "a b"`),
		`retrying on "whim"`:                                    oneRoute("", `"RetryOn": ["whim"]`),
		"the variable %HOSTNAME% is not supported":              oneRoute("", `"ResponseHeaders": {"Add": {"a": "%HOSTNAME%"}}`),
		`setting the header "Host"`:                             oneRoute("", `"RequestHeaders": {"Set": {"host": "a"}}`),
		`policy "whim"`:                                         `"start": {"Type": "resolver", "LoadBalancer": {"Policy": "whim"}}`,
		`hashing by "whim"`:                                     `"start": {"Type": "resolver", "Resolver": {"Target": "a"}, "LoadBalancer": {"Policy": "maglev", "HashPolicies": [{"Field": "whim"}]}}`,
		"not as Consul sends it":                                `"start": {"Type": "splitter"}`,
	} {
		f.httpChain("db", nodes)
		r := k.until(want, func(r Result) bool { return len(r.Problems) == 1 && strings.Contains(r.Problems[0], want) })
		if route := r.Snapshot.Routes[0]; route.Refusal == "" || route.Protocol != "http" || len(route.AllTargets()) > 0 {
			t.Errorf("got %s", describe(r))
		}
	}
}

func TestProtocolIsTheRegistrationsOrElseTheChains(t *testing.T) {
	f := newFake(t)
	f.set("/v1/agent/services", "{"+sidecar("")+"}")
	f.set("/v1/discovery-chain/web", "500 No cluster leader")
	k := f.task("a", mesh.Listeners{})
	k.until("a start to wait", func(r Result) bool { return strings.Contains(fmt.Sprint(r.Waiting), "read the service's protocol: ") })
	f.httpChain("web", plainResolver)
	k.says(`"service":"web","protocol":"http"`)
	f.set("/v1/agent/services", "{"+sidecar(`, "Config": {"protocol": "tcp"}`)+"}")
	k.says(`"service":"web","listeners"`)

	f.set("/v1/agent/services", "{"+sidecar(`, "Config": {"protocol": "GRPC", "local_request_timeout_ms": 1, "local_idle_timeout_ms": "2"}, "Upstreams": [
		{"DestinationName": "db", "LocalBindPort": 1, "Config": {"limits": [{"max_concurrent_requests": 3}], "passive_health_check": [{"max_failures": 4, "interval": "5s"}]}},
		{"DestinationName": "db", "LocalBindPort": 2, "Config": {"passive_health_check": {"Interval": 0, "MaxFailures": 4, "Consecutive5xx": 6, "EnforcingConsecutive5xx": 0,
			"MaxEjectionPercent": null, "BaseEjectionTime": 7000000000}}}]`)+"}")
	k.says(`"service":"web","protocol":"grpc"`)
	k.says(`"timeouts":{"request_ns":1000000,"idle_ns":2000000}`)
	k.says(`"max_requests":3,"ejection":{"failures":{"count":4},"interval_ns":5000000000}`)
	k.says(`"ejection":{"failures":{"count":6,"percent":0},"base_time_ns":7000000000}`)
}

func TestMeshEntrysHTTPSettings(t *testing.T) {
	f := newFake(t)
	k := f.task("a", listening())
	wantJSON(t, k.settled().Snapshot.HTTP, "{}")
	for settings, want := range map[string]string{
		`"InsecureDisablePathNormalization": true, "MergeSlashes": true, "HeadersWithUnderscoresAction": "ALLOW"`:  `{"disabled":true,"merge_slashes":true}`,
		`"PathWithEscapedSlashesAction": "UNESCAPE_AND_FORWARD", "HeadersWithUnderscoresAction": "REJECT_REQUEST"`: `{"escaped_slashes":"unescape","underscores":"reject"}`,
		`"PathWithEscapedSlashesAction": "UNESCAPE_AND_REDIRECT", "HeadersWithUnderscoresAction": "DROP_HEADER"`:   `{"escaped_slashes":"redirect","underscores":"drop"}`,
		`"PathWithEscapedSlashesAction": "FROM_A_LATER_RELEASE"`:                                                   `{"escaped_slashes":"reject"}`,
	} {
		f.set("/v1/config/mesh/mesh", `{"HTTP": {"SanitizeXForwardedClientCert": true, "Incoming": {"RequestNormalization": {`+settings+`}}}}`)
		k.says(`"http":{"normalization":` + want + `,"hide_caller":true}`)
	}
}

func TestOlderProxyIsGivenOnlyWhatItServes(t *testing.T) {
	f := newFake(t)
	f.httpChain("web", plainResolver)
	f.httpChain("db", plainResolver)
	f.set(matchPath, `{"web": [{"SourceNS": "default", "SourceName": "a", "DestinationName": "web", "Permissions": [{"Action": "allow"}]}]}`)
	k := f.task("a", listening("db"))
	k.task.Version = 1
	if s := k.settled().Snapshot; s.Version != 1 || s.Protocol != "" || len(s.Routes[0].Targets) != 1 || s.Intentions.Rules[0].Action == mesh.Allow {
		t.Errorf("got %s", describe(k.last))
	}
	k.says("denies until a restart of the task brings a newer proxy")
	f.httpChain("db", oneRoute("", ""))
	k.says("its service-router needs a newer proxy; restart the task")
}
