package watch

import (
	"crypto/tls"
	"fmt"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

func TestIntentionsThatCannotBeCheckedDeny(t *testing.T) {
	f := newFake(t)
	f.set(matchPath, `{"web": [
		{"SourceNS": "default", "SourceName": "*", "Action": "allow", "Precedence": 8},
		{"SourceNS": "default", "SourceName": "http", "DestinationName": "web", "Permissions": [{"Action": "allow"}], "Precedence": 9},
		{"SourceNS": "default", "SourceName": "jwt", "Action": "allow", "JWT": {"Providers": [{"Name": "okta"}]}, "Precedence": 9},
		{"SourceNS": "default", "SourceName": "twin", "SourcePeer": "other", "Action": "deny", "Precedence": 9},
		{"SourceNS": "default", "SourceName": "grouped", "SourceSamenessGroup": "g", "Action": "deny", "Precedence": 9},
		{"SourceNS": "team", "SourceName": "grouped", "SourceSamenessGroup": "g", "Action": "allow", "Precedence": 9},
		{"SourceNS": "team", "SourceName": "peered", "SourcePeer": "other", "Action": "allow", "Precedence": 9},
		{"SourcePartition": "default", "SourceNS": "default", "SourceName": "odd", "Action": "audit", "Precedence": 9}
	]}`)
	k := f.task("a", listening())
	s := k.settled().Snapshot
	for caller, want := range map[string]bool{
		"default/any": true, "default/twin": true, "default/http": false, "default/jwt": false, "default/grouped": false,
		"team/grouped": false, "team/peered": false, "default/odd": false,
	} {
		namespace, service, _ := strings.Cut(caller, "/")
		if got := s.Authorize(identity.ID{Namespace: namespace, Service: service}); got.Allowed != want {
			t.Errorf("%s: got %+v", caller, got)
		}
	}
	k.says("The intention http -> web has HTTP permissions")
}

func TestDefaultIsToDenyUnlessAllowIsCertain(t *testing.T) {
	const says, matched, gone = `{"Authorized": true, "Reason": "Default intention policy"}`, `{"Authorized": true, "Reason": "Matched L4 intention"}`, "404 gone"
	for _, c := range []struct {
		consul           string
		configured, want mesh.Action
	}{
		{says, "", mesh.Allow}, {says, mesh.Deny, mesh.Deny}, {`{"Reason": "Default"}`, mesh.Allow, mesh.Deny},
		{matched, "", ""}, {gone, "", ""}, {gone, mesh.Allow, mesh.Allow}, {"500 broken", mesh.Allow, mesh.Allow},
	} {
		t.Run("", func(t *testing.T) {
			f := newFake(t)
			f.set(authorizePath, c.consul)
			k := f.task("a", listening())
			k.task.DefaultIntention = c.configured
			if r := k.settled(); r.Snapshot.Intentions.Default != c.want || (c.want == "") != strings.Contains(describe(r), "set default_intention_policy") {
				t.Errorf("%+v: got %s", c, describe(r))
			}
		})
	}
}

func TestMeshEntrysTLSSettings(t *testing.T) {
	f := newFake(t)
	f.set("/v1/config/mesh/mesh", `{"TLS": {"Incoming": {"TLSMinVersion": "TLSv1_3", "ECDHCurves": ["P-384", "later"]},
		"Outgoing": {"TLSMaxVersion": "TLSv1_2", "CipherSuites": ["TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384", "TLS_RSA_WITH_AES_128_CBC_SHA"]}}}`)
	k, want := f.task("a", listening()), mesh.TLS{
		Incoming: mesh.TLSSettings{MinVersion: tls.VersionTLS13, Curves: []uint16{uint16(tls.CurveP384)}},
		Outgoing: mesh.TLSSettings{MaxVersion: tls.VersionTLS12, CipherSuites: []uint16{tls.TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384}},
	}
	if got := k.settled().Snapshot.TLS; !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
	for key, value := range map[string]string{"TLSMaxVersion": `"TLSv1_1"`, "TLSMinVersion": `"TLSv1_4"`, "CipherSuites": `["weak"]`, "ECDHCurves": `["later"]`} {
		f.set("/v1/config/mesh/mesh", fmt.Sprintf(`{"TLS": {"Incoming": {%q: %s}}}`, key, value))
		if r := k.says("TLS.Incoming." + key); r.Snapshot.TLS.Incoming.Refusal == "" || len(r.Problems) != 1 {
			t.Errorf("%s: got %s", key, describe(r))
		}
	}
}

func sidecar(proxy string) string {
	return `"_nomad-task-a1-group-g-web-80-sidecar-proxy": {"Kind": "connect-proxy", "Address": "10.0.0.1", "Port": 2000,
		"Proxy": {"DestinationServiceName": "web", "LocalServicePort": 80 ` + proxy + `}}`
}

func TestRegistrationBecomesListeners(t *testing.T) {
	f := newFake(t)
	f.set("/v1/agent/services", "{"+strings.Replace(sidecar(`, "Mode": "transparent"`), "a1", "a12", 1)+","+sidecar(`,
		"Config": {"bind_address": "::", "bind_port": 2001, "max_inbound_connections": "7", "local_connect_timeout_ms": 9, "envoy_stats_tags": ["a=b"], "envoy_tracing_json": "{}"},
		"MeshGateway": {"Mode": "local"}, "Expose": {"Paths": [{"ListenerPort": 2002, "LocalPathPort": 81, "Path": "/h?x", "Protocol": "http2"}]},
		"Upstreams": [
			{"DestinationName": "*", "CentrallyConfigured": true},
			{"DestinationName": "db", "DestinationNamespace": "default", "LocalBindPort": 5432, "Config": {"protocol": "tcp", "limits": [{"max_connections": 3}]}},
			{"DestinationName": "db", "LocalBindSocketPath": "/alloc/db", "LocalBindSocketMode": "0660", "MeshGateway": {"Mode": "none"}, "Config": {"limits": {"MaxConnections": 4}}}
		]`)+"}")
	k := f.task("a", mesh.Listeners{})
	got := describe(k.settled())
	const want = `"listeners":{"inbound":{"listen":":2001","to":"127.0.0.1:80","connect_timeout_ns":9000000,"max_connections":7},"upstreams":[` +
		`{"listen":"127.0.0.1:5432","destination":{"name":"db","mesh_gateway":"local","protocol":"tcp"},"max_connections":3},` +
		`{"listen":"unix:///alloc/db","destination":{"name":"db","mesh_gateway":"none"},"max_connections":4,"socket_mode":432}],` +
		`"exposed":[{"listen":":2002","path":"/h","to":"127.0.0.1:81","http2":true}]}`
	if !strings.Contains(got, want) {
		t.Errorf("got %s\nwant %s", got, want)
	}

	// Nomad removes the registration some time before it stops the task.
	f.set("/v1/agent/services", "{}")
	if r := k.says("no sidecar is registered"); !strings.Contains(describe(r), want) || len(r.Problems) > 0 {
		t.Errorf("got %s, want the last listeners", describe(r))
	}
}

func TestWhatCannotBeHonouredIsRefusedByName(t *testing.T) {
	upstream := func(keys string) string {
		return sidecar(`, "Upstreams": [{"DestinationName": "db", "LocalBindPort": 5432, ` + keys + `}]`)
	}
	for want, c := range map[string]struct {
		services  string
		listeners int
	}{
		"transparent proxying":                      {sidecar(`, "Mode": "transparent"`), 0},
		`extension "builtin/ext-authz"`:             {sidecar(`, "EnvoyExtensions": [{"Name": "builtin/ext-authz"}]`), 0},
		"override envoy_bootstrap_json_tpl":         {sidecar(`, "Config": {"envoy_bootstrap_json_tpl": "{}"}`), 0},
		"Expose.Checks":                             {sidecar(`, "Expose": {"Checks": true}`), 0},
		"neither loopback nor a socket":             {sidecar(`, "LocalServiceAddress": "10.0.0.9"`), 0},
		"being a gateway (ingress-gateway)":         {`"_nomad-task-a1-gw": {"Kind": "ingress-gateway"}`, 0},
		"2 sidecars of this allocation":             {sidecar("") + "," + strings.Replace(sidecar(""), "-80-", "-81-", 1), 0},
		`upstream "db": the cluster peer "other"`:   {upstream(`"DestinationPeer": "other"`), 1},
		"another namespace or partition":            {upstream(`"DestinationPartition": "p"`), 1},
		"override envoy_listener_json":              {upstream(`"Config": {"envoy_listener_json": "{}"}`), 1},
		`connect_timeout_ms = "soon" is not`:        {upstream(`"Config": {"connect_timeout_ms": "soon"}`), 1},
		`"../acl/token/self" is not a service name`: {upstream(`"DestinationName": "../acl/token/self"`), 1},
	} {
		t.Run(want, func(t *testing.T) {
			f := newFake(t)
			f.set("/v1/agent/services", "{"+sidecar("")+"}")
			k := f.task("a", mesh.Listeners{})
			k.settled()
			f.set("/v1/agent/services", "{"+c.services+"}")
			if r := k.says(want); r.Refused == nil || len(r.Snapshot.Listeners.Addresses()) != c.listeners {
				t.Errorf("got %s, want a refusal that leaves %d listeners", describe(r), c.listeners)
			}
			f.set("/v1/agent/services", "{"+sidecar("")+"}")
			if r := k.until("its end", func(r Result) bool { return len(r.Problems) == 0 }); r.Snapshot.Listeners.Inbound == nil || r.Snapshot.Intentions == nil {
				t.Errorf("got %s, want the listener back with its rules", describe(r))
			}
		})
	}
}

func TestRoutesThatCannotBeFollowedAreRefused(t *testing.T) {
	f := newFake(t)
	k := f.task("a", listening("db"))
	k.says("10.0.0.1:1")
	refused := func(want string) {
		if r := k.says(want); len(r.Snapshot.Routes[0].Targets) > 0 || len(r.Problems) != 1 {
			t.Errorf("got %s, want no target and one problem", describe(r))
		}
	}
	for target, want := range map[string]string{`"Peer": "other"`: "cluster peer", `"External": true`: "ExternalSNI", `"Partition": "p"`: "or partition"} {
		f.chain("db", `"Service": "db", "Datacenter": "dc1", `+target)
		refused(want)
	}
}

func TestTerminatingGatewayMustProveTheTargetsIdentity(t *testing.T) {
	f := newFake(t)
	f.set("/v1/health/connect/db", entries(instance(1, `, "Kind": "terminating-gateway", "Service": "door", "Weights": {"Passing": 500}`), instance(2, `, "Weights": {}`)))
	f.task("a", listening("db")).says(`"identity":"spiffe://td.consul/ns/default/dc/dc1/svc/db","instances":[{"address":"10.0.0.1:1","weight":128}]`)
}

func TestOnlyTokensThatSeeTheSameShareAQuery(t *testing.T) {
	f := newFake(t)
	f.change(func() { f.reads["narrow"] = "web db" })
	narrow := f.task("narrow", listening("db"))
	narrow.says("Consul hides what it cannot read")
	first, second := f.task("a", listening("db")), f.task("b", listening("db"))
	first.says("10.0.0.1:1")
	second.says("10.0.0.1:1")
	if got := describe(narrow.settled()); strings.Contains(got, "10.0.0.1") {
		t.Errorf("the narrow token got %s", got)
	}
	watches := func() (n int) {
		f.hub.mu.Lock()
		defer f.hub.mu.Unlock()
		for key := range f.hub.queries {
			if strings.HasPrefix(key.name, "health") {
				n++
			}
		}
		return n
	}
	if n := watches(); n != 2 {
		t.Errorf("there are %d watches of the instances, want 2", n)
	}

	t.Log("the owner's token loses its rights, and Consul says so with an empty list")
	f.change(func() { f.reads["a"], f.replies["/v1/health/connect/db"] = "nothing", entries(instance(2, "")) })
	second.until("the new instance", func(r Result) bool {
		if len(r.Snapshot.Routes[0].Targets[0].Instances) == 0 {
			t.Fatal("the other task lost its instances")
		}
		return strings.Contains(describe(r), "10.0.0.1:2")
	})
	first.says("lacks service:write")
	f.set("/v1/health/connect/db", entries(instance(3, "")))
	second.says("10.0.0.1:3")
	if got := describe(first.settled()); !strings.Contains(got, "10.0.0.1:") || strings.Contains(got, "10.0.0.1:3") {
		t.Errorf("got %s, want the instances from before the refusal", got)
	}

	first.Close()
	narrow.Close()
	f.set("/v1/health/connect/db", "[]")
	second.until("no instances", func(r Result) bool { return len(r.Snapshot.Routes[0].Targets[0].Instances) == 0 })
	if second.Close(); watches() != 0 {
		t.Error("a watch has outlived its tasks")
	}
}

func TestOutageKeepsTheLastSnapshot(t *testing.T) {
	for _, fault := range []string{"500 No cluster leader", "{}", "<html>"} {
		t.Run(fault, func(t *testing.T) {
			f := newFake(t)
			f.set(matchPath, `{"web": [{"SourceName": "a", "Action": "allow"}]}`)
			k := f.task("a", listening("db"))
			before := k.settled().Snapshot
			for _, path := range []string{matchPath, "/v1/discovery-chain/db"} {
				f.set(path, fault)
			}
			kept := func(r Result) bool {
				if !reflect.DeepEqual(r.Snapshot, before) || r.Refused != nil {
					t.Fatalf("got %s", describe(r))
				}
				return r.Outage != nil
			}
			k.until("the outage", kept)

			t.Log("a new plugin starts from it")
			f.set("*", fault)
			k.Close()
			k = f.task("b", listening("db"))
			k.last.Snapshot = before
			k.until("the outage", kept)
		})
	}
}

func TestSilentDatacenterDelaysNoDeny(t *testing.T) {
	f := newFake(t)
	var names []string
	for i := range mesh.MaxUpstreams {
		names = append(names, fmt.Sprint("far", i))
		f.chain(names[i], fmt.Sprintf(`"Service": %q, "Datacenter": "dc2"`, names[i]))
		f.set("/v1/health/connect/"+names[i], hang)
	}
	far, near := f.task("a", listening(names...)), f.task("b", listening("db"))
	far.until("the reads of dc2", func(Result) bool {
		f.hub.mu.Lock()
		defer f.hub.mu.Unlock()
		return len(f.hub.queries) > 3*mesh.MaxUpstreams
	})
	near.says("10.0.0.1:1")
	f.change(func() { f.replies[matchPath] = `{"web": [{"SourceName": "intruder", "Action": "deny"}]}` })
	far.says("intruder")
}

// An agent that reaches no server answers by its down_policy.
func TestDefaultIsNotTakenFromAnAgentThatIsCutOff(t *testing.T) {
	f := newFake(t)
	k := f.task("a", listening())
	k.says(`"default":"deny"`)
	f.change(func() {
		f.replies["/v1/acl/token/self"], f.replies[authorizePath] = "500 No known Consul servers", `{"Authorized": true, "Reason": "Default behavior configured by ACLs"}`
	})
	k.until("the failure of that read", func(r Result) bool {
		if r.Snapshot.Intentions.Default != mesh.Deny {
			t.Fatalf("got %s", describe(r))
		}
		return ask(k.Watcher, defaultQuestion("td.consul", true)).err != nil
	})
}

// An agent that has only just reached its servers may still deny everything.
func TestDenialThatTheServersContradictIsNoRefusal(t *testing.T) {
	const entry = "/v1/config/service-defaults/web"
	f := newFake(t)
	f.change(func() {
		f.reads["a"], f.replies[entry] = "nothing", `404 Config entry not found for "service-defaults" / "web"`
	})
	k := f.task("a", listening())
	askRights := func() answer[ownRights] {
		class := ask(k.Watcher, classQuestion("a"))
		if !class.known {
			return answer[ownRights]{}
		}
		return ask(k.Watcher, ownRightsQuestion("a", class.value, "web"))
	}
	k.until("the answer about its rights", func(Result) bool {
		rights := askRights()
		if rights.known {
			t.Fatalf("the agent's denial was believed: %+v", rights.value)
		}
		return rights.err != nil
	})
	f.set(entry, "403 Permission denied")
	k.until("the confirmed denial", func(Result) bool {
		rights := askRights()
		return rights.known && !rights.value.write
	})
}

func TestTaskThatJoinedDuringAReadCarriesOnForOneThatLeft(t *testing.T) {
	f := newFake(t)
	first, second := f.task("a", listening("db")), f.task("b", listening("db"))
	first.says("10.0.0.1:1")
	if !wait.Poll(8*time.Second, func() bool { return f.hub.count(&f.hub.blocking, 0) == 3 }) {
		t.Fatal("the chains and the instances are not being watched")
	}
	second.says("10.0.0.1:1")
	first.Close()
	f.change(func() { f.reads["a"], f.replies["/v1/health/connect/db"] = "nothing", entries(instance(2, "")) })
	second.until("the new instance", func(r Result) bool {
		if a := ask(second.Watcher, healthQuestion(ask(second.Watcher, classQuestion("b")).value, "connect/db", "", "dc1", "dc1")); !a.known {
			t.Fatalf("the other task's refusal has reached this one: %v", a.err)
		}
		return strings.Contains(describe(r), "10.0.0.1:2")
	})
}

// The class and each right are read apart, so the class may be the first to change.
func TestRightsFromBeforeATokenChangedDoNotVouchForAnEmptyList(t *testing.T) {
	for reads, want := range map[string]string{"nothing": "lacks service:write", "web": `lacks service:read on "db"`} {
		t.Run(reads, func(t *testing.T) {
			f := newFake(t)
			k := f.task("a", listening("db"))
			k.says("10.0.0.1:1")
			f.hub.mu.Lock()
			for key, q := range f.hub.queries {
				if key.audience == "a" && key.name != "class" {
					q.stop() // its answer stays as it is
				}
			}
			f.hub.mu.Unlock()
			f.change(func() { f.reads["a"] = reads })
			k.until(want, func(r Result) bool {
				if !strings.Contains(describe(r), "10.0.0.1:1") {
					t.Fatalf("the task lost its instances: %s", describe(r))
				}
				return r.Refused != nil && strings.Contains(r.Refused.Error(), want)
			})
		})
	}
}
