package plan

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
)

func TestDeadlockIsTakenApartFromTheGatewayInwards(t *testing.T) {
	start := meshOf(t, allHTTP, gateway(HTTP, `{"Name":"a"}`), router("a", "b"), failsOver("b", "c"),
		entry(Splitter, "b", `"Splits":[{"Weight":50},{"Weight":50,"Service":"c"}]`))
	p := mustSet(t, start, GRPC, "a", "b", "c")
	wantSteps(t, p.Steps,
		`update ingress-gateway "edge"`, `delete service-router "a"`, `delete service-splitter "b"`, `update service-resolver "b"`,
		`create service-defaults "a"`, `create service-defaults "b"`, `create service-defaults "c"`,
		`update service-resolver "b"`, `create service-splitter "b"`, `create service-router "a"`, `update ingress-gateway "edge"`)
	wantText(t, p.Text(), `From step 2 to step 10, calls to "a" bypass its service-router.`)
	if len(p.Losses) > 0 {
		t.Errorf("losses %q, want none", p.Losses)
	}
}

func TestEntriesThatTieNothingDownAreNotDetached(t *testing.T) {
	for name, tie := range map[string]string{
		"a router to itself":           router("a", "A"),
		"a failover to a datacenter":   entry(Resolver, "a", `"Failover":{"*":{"Datacenters":["dc2"]}}`),
		"a failover to a peer":         entry(Resolver, "a", `"Failover":{"*":{"Targets":[{"Service":"b","Peer":"east"}]}}`),
		"a redirect to a peer":         entry(Resolver, "a", `"Redirect":{"Service":"b","Peer":"east"}`),
		"a route to another namespace": entry(Router, "x", `"Routes":[{"Destination":{"Service":"a","Namespace":"other"}}]`),
		"L7 intentions":                entry(Intentions, "a", l7),
	} {
		t.Run(name, func(t *testing.T) {
			wantSteps(t, mustSet(t, meshOf(t, allHTTP, tie), GRPC, "a").Steps, `create service-defaults "a"`)
		})
	}
}

func TestOthersThatMustMoveAreNamed(t *testing.T) {
	virtual := entry(Splitter, "v", `"Splits":[{"Weight":100,"Service":"b"}]`)
	for name, tt := range map[string]struct {
		entries []string
		service string
		to      Protocol
		want    []string
	}{
		"the owner of a router":                     {[]string{router("a", "b")}, "b", TCP, []string{"a"}},
		"not the targets of a router that goes":     {[]string{router("a", "b")}, "a", TCP, nil},
		"the targets of a router that stays":        {[]string{router("a", "B")}, "a", GRPC, []string{"B"}},
		"through several links":                     {[]string{router("x", "a"), failsOver("a", "b"), failsOver("b", "c")}, "c", TCP, []string{"b", "a", "x"}},
		"each of a failover's targets":              {[]string{entry(Resolver, "a", `"Failover":{"*":{"Targets":[{"Service":"b"},{"Service":"c"}]}}`)}, "a", TCP, []string{"b", "c"}},
		"a service that would follow its splitter":  {[]string{virtual}, "b", GRPC, []string{"v"}},
		"a service that a splitter's owner follows": {[]string{virtual}, "v", GRPC, []string{"b"}},
	} {
		t.Run(name, func(t *testing.T) {
			m := meshOf(t, append(tt.entries, allHTTP)...)
			_, err := Set(m, Switch{Services: []string{tt.service}, Protocol: tt.to})
			var got []string
			if incomplete, ok := errors.AsType[*IncompleteError](err); ok {
				got = incomplete.Services
			}
			if !slices.Equal(got, tt.want) {
				t.Fatalf("named %q (%v), want %q", got, err, tt.want)
			}
			mustSet(t, m, tt.to, append(got, tt.service)...)
		})
	}
}

func TestEditsKeepFieldsThatWeDoNotKnow(t *testing.T) {
	const future = `"Future":{"Big":18446744073709551615,"Empty":{}}`
	start := meshOf(t,
		entry(ServiceDefaults, "a", `"Protocol":"http","ModifyIndex":7,"Hash":1,`+future), defaults("b", HTTP),
		entry(Resolver, "a", future+`,"Subsets":{"v1":{}},"Failover":{"v1":{`+future+`},"*":{"Service":"b"}}`),
		entry(Intentions, "a", `"Sources":[{"Name":"ui","Permissions":[{}],`+future+`}]`),
		entry(Ingress, "edge", future+`,"Listeners":[{"Port":1,"Protocol":"http",`+future+`,"Services":[{"Name":"a",`+future+`}]}]`))
	p, err := Set(start, Switch{Services: []string{"a", "b"}, Protocol: TCP, Intentions: Deny})
	if err != nil {
		t.Fatal(err)
	}
	for _, step := range p.Steps {
		written := string(encode(step.After))
		want := strings.Count(string(start[step.After.Key()].raw), future)
		if step.Temporary && step.After.Kind == Ingress {
			want = 1
		}
		if got := strings.Count(written, future); got != want || strings.Contains(written, "ModifyIndex") || strings.Contains(written, "Hash") {
			t.Errorf("%s writes %s; want the unknown field %d times and no bookkeeping", step, written, want)
		}
	}
}

func TestListenersAreConvertedOnlyWhereFaithful(t *testing.T) {
	for name, tt := range map[string]struct {
		from, to       Protocol
		services, want string
		loss           string
	}{
		"one plain service":     {HTTP, TCP, `{"Name":"a"}`, gateway(TCP, `{"Name":"a"}`), ""},
		"tcp to http":           {TCP, HTTP, `{"Name":"a"}`, gateway(HTTP, `{"Name":"a"}`), ""},
		"hosts, to grpc":        {HTTP, GRPC, `{"Name":"a","Hosts":["h"]},{"Name":"b"}`, gateway(GRPC, `{"Name":"a","Hosts":["h"]},{"Name":"b"}`), ""},
		"hosts, to tcp":         {HTTP, TCP, `{"Name":"a","Hosts":["h"]}`, entry(Ingress, "edge", ""), `limited to the hosts "h"`},
		"header rules":          {HTTP, TCP, `{"Name":"a","RequestHeaders":{"Remove":["x-admin"]}}`, entry(Ingress, "edge", ""), "header rules"},
		"two services":          {HTTP, TCP, `{"Name":"a"},{"Name":"b"}`, entry(Ingress, "edge", ""), "only one service"},
		"a service that stays":  {HTTP, GRPC, `{"Name":"a"},{"Name":"z"}`, gateway(HTTP, `{"Name":"z"}`), `stays http for "z"`},
		"beside the wildcard":   {HTTP, GRPC, `{"Name":"a"},{"Name":"*"}`, gateway(HTTP, `{"Name":"*"}`), `stays http for "*"`},
		"in another namespace":  {HTTP, TCP, `{"Name":"a","Namespace":"x"}`, gateway(HTTP, `{"Name":"a","Namespace":"x"}`), ""},
		"spelled in other case": {HTTP, TCP, `{"Name":"A"}`, gateway(TCP, `{"Name":"A"}`), ""},
	} {
		t.Run(name, func(t *testing.T) {
			start := meshOf(t, defaults("a", tt.from), defaults("b", tt.from), defaults("z", tt.from), gateway(tt.from, tt.services))
			p := mustSet(t, start, tt.to, "a", "b")
			if got := after(t, start, p.Steps)[Key{Ingress, "edge"}]; !got.Equal(parse(t, tt.want)) {
				t.Errorf("the gateway ends as %s, want %s", got.raw, tt.want)
			}
			if losses := strings.Join(p.Losses, "\n"); !strings.Contains(losses, tt.loss) || (losses == "") != (tt.loss == "") {
				t.Errorf("losses %q, want %q", losses, tt.loss)
			}
		})
	}
}

func TestTCPListenerThatConsulToleratesIsLeftAlone(t *testing.T) {
	start := meshOf(t, defaults("a", HTTP), gateway(TCP, `{"Name":"a"}`))
	for _, to := range []Protocol{TCP, GRPC} {
		p := mustSet(t, start, to, "a")
		wantSteps(t, p.Steps, `update service-defaults "a"`)
		wantSteps(t, Rollback(after(t, start, p.Steps), p.Steps), `update service-defaults "a"`)
	}

	// Consul tolerates it only until the gateway is next written.
	start = meshOf(t, allHTTP, entry(Ingress, "edge", `"Listeners":[{"Port":1,"Protocol":"tcp","Services":[{"Name":"a"}]},{"Port":2,"Protocol":"http","Services":[{"Name":"b"}]}]`))
	_, err := Set(start, Switch{Services: []string{"b"}, Protocol: TCP})
	wantText(t, fmt.Sprint(err), `listens for tcp on port 1, and "a" behind it would be http`)
}

const l7 = `"Sources":[{"Name":"ui","Permissions":[{"Action":"allow","HTTP":{"PathExact":"/"}}]},{"Name":"db","Action":"deny"},{"Name":"*","Action":"allow"}]`

func TestL7IntentionsNeedTheOperatorsChoice(t *testing.T) {
	const jwt = `"JWT":{"Providers":[{"Name":"idp"}]},`
	const sources = `"Sources":[{"Name":"ui","Action":%q},{"Name":"db","Action":"deny"},{"Name":"*","Action":%q}]`
	for name, tt := range map[string]struct {
		fields string
		action Action
		want   string
	}{
		"permissions denied":  {l7, Deny, fmt.Sprintf(sources, Deny, Allow)},
		"permissions allowed": {l7, Allow, fmt.Sprintf(sources, Allow, Allow)},
		"a JWT requirement":   {jwt + fmt.Sprintf(sources, Allow, Allow), Deny, jwt + fmt.Sprintf(sources, Deny, Deny)},
	} {
		t.Run(name, func(t *testing.T) {
			start := meshOf(t, allHTTP, entry(Intentions, "a", tt.fields))
			request := Switch{Services: []string{"a"}, Protocol: TCP}
			_, err := Set(start, request)
			if incomplete, ok := errors.AsType[*IncompleteError](err); !ok || !incomplete.NeedsIntentions {
				t.Fatalf("with no choice: %v", err)
			}
			request.Intentions = tt.action
			p, err := Set(start, request)
			if err != nil {
				t.Fatal(err)
			}
			wantSteps(t, p.Steps, `update service-intentions "a"`, `create service-defaults "a"`)
			if got := p.Steps[0].After; !got.Equal(parse(t, entry(Intentions, "a", tt.want))) {
				t.Errorf("intentions end as %s, want %s", got.raw, tt.want)
			}
			// Going back, nothing is allowed again before it can be checked again.
			wantSteps(t, Rollback(after(t, start, p.Steps), p.Steps), `delete service-defaults "a"`, `update service-intentions "a"`)
		})
	}
}

func TestSideEffectsAreWarnedOf(t *testing.T) {
	for name, tt := range map[string]struct {
		entry    string
		from, to Protocol
		want     string
	}{
		"a wildcard listener gains it": {gateway(HTTP, `{"Name":"*"}`), TCP, HTTP, `"a" becomes REACHABLE through ingress-gateway "edge"`},
		"a wildcard listener loses it": {gateway(HTTP, `{"Name":"*"}`), HTTP, TCP, `"a" drops out of ingress-gateway "edge"`},
		"an http route":                {entry(HTTPRoute, "r", `"Rules":[{"Services":[{"Name":"a"}]}]`), HTTP, TCP, `no longer fits http-route "r"`},
		"a tcp route":                  {entry(TCPRoute, "r", `"Services":[{"Name":"a"}]`), TCP, HTTP, `no longer fits tcp-route "r"`},
		"a caller's override":          {entry(ServiceDefaults, "ui", `"UpstreamConfig":{"Overrides":[{"Name":"a","Protocol":"http"}]}`), HTTP, TCP, `makes "ui" call it with http`},
		"an Envoy extension":           {entry(ServiceDefaults, "a", `"Protocol":"http","EnvoyExtensions":[{"Name":"builtin/ext-authz"}]`), HTTP, TCP, "builtin/ext-authz"},
	} {
		t.Run(name, func(t *testing.T) {
			p := mustSet(t, meshOf(t, defaults("a", tt.from), tt.entry), tt.to, "a")
			wantSteps(t, p.Steps, `update service-defaults "a"`)
			wantText(t, p.Text(), tt.want)
		})
	}
}

func TestResolverOfAnExportedServiceIsNotTakenApart(t *testing.T) {
	start := meshOf(t, failsOver("a", "b"), entry(ExportedServices, "default", `"Services":[{"Name":"a","Consumers":[{"Peer":"east"}]}]`))
	_, err := Set(start, Switch{Services: []string{"a", "b"}, Protocol: HTTP})
	wantText(t, fmt.Sprint(err), `"a" is exported to a peer`)
}

func TestDefaultsAreWrittenOnlyWhereNeeded(t *testing.T) {
	silent := entry(ServiceDefaults, "a", "")
	for name, tt := range map[string]struct {
		entries []string
		to      Protocol
		want    []string
	}{
		"tcp by default":                  {nil, TCP, nil},
		"http by proxy-defaults":          {[]string{allHTTP}, HTTP, nil},
		"proxy-defaults in upper case":    {[]string{entry(ProxyDefaults, "global", `"Config":{"PROTOCOL":"HTTP"}`)}, HTTP, nil},
		"proxy-defaults with no string":   {[]string{entry(ProxyDefaults, "global", `"Config":{"protocol":[1]}`)}, TCP, nil},
		"no Protocol means tcp":           {[]string{silent}, TCP, nil},
		"no Protocol hides http":          {[]string{allHTTP, silent}, HTTP, []string{`update service-defaults "a"`}},
		"its own proxy follows the other": {[]string{allHTTP, silent}, TCP, []string{`update service-defaults "a"`}},
	} {
		t.Run(name, func(t *testing.T) {
			wantSteps(t, mustSet(t, meshOf(t, tt.entries...), tt.to, "A", "a").Steps, tt.want...)
		})
	}
}
