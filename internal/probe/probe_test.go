package probe

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/handshake"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/watch"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// directory is a catalog with one service, api.
type directory struct {
	route      mesh.Route
	registered watch.Registered
	intentions mesh.Intentions
	protocol   mesh.Protocol
}

func (d directory) Route(context.Context, mesh.Destination) (mesh.Route, error) { return d.route, nil }

func (d directory) Registered(context.Context, identity.ID) (watch.Registered, error) {
	return d.registered, nil
}

func (d directory) Intentions(context.Context, string) (*mesh.Intentions, mesh.Protocol, error) {
	return &d.intentions, d.protocol, nil
}

func serve(t *testing.T, handle func(net.Conn)) netip.AddrPort {
	listener := testkit.Listen(t)
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			handle(conn)
			_ = conn.Close()
		}
	}()
	return listener.Addr().(*net.TCPAddr).AddrPort()
}

func serveTLS(t *testing.T, bundle *identity.Bundle, change func(*tls.Config)) netip.AddrPort {
	config := &tls.Config{Certificates: []tls.Certificate{*bundle.TLS()}}
	if change != nil {
		change(config)
	}
	return serve(t, func(conn net.Conn) { _, _ = io.Copy(io.Discard, tls.Server(conn, config)) })
}

func trusting(ca *consultest.CA, auth tls.ClientAuthType, version uint16) func(*tls.Config) {
	return func(c *tls.Config) {
		c.ClientAuth, c.ClientCAs, c.MaxVersion = auth, x509.NewCertPool(), version
		c.ClientCAs.AppendCertsFromPEM(ca.Roots().PEM())
	}
}

// These are the causes and the cases that e2e/proxy cannot cheaply have a cluster show.
func TestCausesOfAServer(t *testing.T) {
	ca, stranger := consultest.NewCA(t), consultest.NewCA(t)
	stranger.Rotate(false) // so that its roots have other names
	stranger.PruneOldRoots()
	caller, api := ca.Bundle("web"), ca.Bundle("api")
	ca.Rotate(true)
	rotated := ca.Bundle("api")
	nameless := meshtest.NewCA(t, "other.consul").Leaf(t, time.Now().Add(time.Hour))
	demanding := trusting(ca, tls.RequireAndVerifyClientCert, 0)
	for name, c := range map[string]struct {
		at        netip.AddrPort
		anonymous bool
		want      Cause
		words     string
	}{
		"cross-signed": {serveTLS(t, rotated, demanding), false, OK, ""},
		"a chain cut short": {serveTLS(t, rotated, func(c *tls.Config) { c.Certificates[0].Certificate = c.Certificates[0].Certificate[:1] }),
			false, Untrusted, "send all of cert.pem"},
		"not a service":   {serveTLS(t, api, func(c *tls.Config) { c.Certificates[0] = nameless }), false, Untrusted, "not that of a Consul service"},
		"TLS 1.1":         {serveTLS(t, api, func(c *tls.Config) { c.MinVersion, c.MaxVersion = tls.VersionTLS10, tls.VersionTLS11 }), false, HandshakeFailed, "protocol version"},
		"hangs up":        {serve(t, func(net.Conn) {}), false, NotTLS, ""},
		"refuses in 1.2":  {serveTLS(t, api, trusting(stranger, tls.RequireAndVerifyClientCert, tls.VersionTLS12)), false, CertificateRefused, "roots_change_mode"},
		"refuses in 1.3":  {serveTLS(t, api, trusting(stranger, tls.RequireAndVerifyClientCert, 0)), false, CertificateRefused, "roots_change_mode"},
		"names other CAs": {serveTLS(t, api, trusting(stranger, tls.RequestClientCert, 0)), false, CertificateRefused, "other CAs"},
		"demands in 1.2":  {serveTLS(t, api, trusting(ca, tls.RequireAndVerifyClientCert, tls.VersionTLS12)), true, CertificateRefused, "pass -as"},
		"merely asks":     {serveTLS(t, api, trusting(ca, tls.RequestClientCert, 0)), true, OK, "may refuse requests"},
		"closes afterwards": {serve(t, func(conn net.Conn) {
			_ = tls.Server(conn, &tls.Config{Certificates: []tls.Certificate{*api.TLS()}}).Handshake()
		}), false, Closed, ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			from := Caller{Bundle: caller, Roots: caller.Roots(), Directory: directory{intentions: mesh.Intentions{Default: mesh.Allow}}}
			if c.anonymous {
				from.Bundle = nil
			}
			wantReport(t, from, Target{Host: "127.0.0.1", Port: c.at.Port()}, c.words, c.want)
		})
	}
}

func wantReport(t *testing.T, from Caller, target Target, words string, causes ...Cause) {
	t.Helper()
	report, err := Run(t.Context(), from, target)
	testkit.Must(t, err)
	var got []Cause
	for _, result := range report.Results {
		got = append(got, result.Cause)
	}
	if fmt.Sprint(got) != fmt.Sprint(causes) || !strings.Contains(fmt.Sprint(report), words) {
		t.Errorf("%+v, want %s and %q", report, causes, words)
	}
}

func TestCallersOwnExpiryIsNamed(t *testing.T) {
	own := consultest.NewCA(t).Bundle("web")
	seen := handshake.Result{AskedForCertificate: true, Err: io.EOF}
	if v := judgeWelcome(seen, own, own.NotAfter().Add(time.Second)); v.cause != CertificateRefused || !strings.Contains(v.problem, "which expired") {
		t.Errorf("%+v", v)
	}
}

func TestRoutesAndIntentions(t *testing.T) {
	ca := consultest.NewCA(t)
	caller, api := ca.Bundle("web"), ca.Bundle("api")
	empty := func(name string) mesh.Target { return mesh.Target{Name: name, Identity: api.ID().String()} }
	live := func(name string) mesh.Target {
		target := empty(name)
		target.Instances = []mesh.Instance{{Address: serveTLS(t, api, nil)}}
		return target
	}
	via := func(targets ...mesh.Target) mesh.Route { return mesh.Route{Resolver: mesh.Resolver{Targets: targets}} }
	byRule := func(action mesh.Action, source string, permissions ...mesh.Permission) mesh.Intentions {
		return mesh.Intentions{Default: mesh.Deny, Rules: []mesh.Rule{{Namespace: "default", Source: source, Destination: "api", Action: action, Permissions: permissions}}}
	}
	allow, inMesh := mesh.Intentions{Default: mesh.Allow}, watch.Registered{All: 1, InMesh: 1}
	permitted := byRule(mesh.ByPermissions, "web", mesh.Permission{Action: mesh.Allow})
	for name, c := range map[string]struct {
		directory
		words string
		want  []Cause
	}{
		"failover": {directory{via(empty("a"), live("b"), live("c")), inMesh, allow, ""}, "fail over to b", []Cause{OK}},
		"an empty split": {directory{mesh.Route{Resolvers: []mesh.Resolver{via(live("stable")).Resolver, via(empty("canary")).Resolver}}, inMesh, allow, ""},
			"none of its 1 registered", []Cause{OK, NoInstance}},
		"permissions":        {directory{via(live("a")), inMesh, permitted, "http"}, "can still get 403", []Cause{OK}},
		"permissions on TCP": {directory{via(live("a")), inMesh, permitted, ""}, "change the source", []Cause{Denied}},
		"a wildcard":         {directory{via(live("a")), inMesh, byRule(mesh.Deny, "*"), ""}, "* -> api denies it if it should, run: consul intention create -allow web api", []Cause{Denied}},
		"not enforced":       {directory{via(live("a")), watch.Registered{All: 1}, byRule(mesh.Deny, "web"), ""}, "may ignore intentions", []Cause{OK}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			wantReport(t, Caller{Bundle: caller, Roots: caller.Roots(), Directory: c.directory}, Target{Destination: mesh.Destination{Name: "api"}}, c.words, c.want...)
		})
	}
}

func TestTargetsAsPeopleTypeThem(t *testing.T) {
	for text, want := range map[string]Target{
		"api":                       {Destination: mesh.Destination{Name: "api"}},
		"api.service.consul\r\n":    {Destination: mesh.Destination{Name: "api"}},
		"api@DC2":                   {Destination: mesh.Destination{Name: "api", Datacenter: "dc2"}},
		"8443":                      {Host: "127.0.0.1", Port: 8443},
		":8443":                     {Host: "127.0.0.1", Port: 8443},
		"[::1]:8443":                {Host: "::1", Port: 8443},
		"https://a.test/health?x=1": {Host: "a.test", Port: 443},
	} {
		if got, err := ParseTarget(text, ""); got != want || err != nil {
			t.Errorf("%q: %+v, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "192.0.2.7", "::1", "a:0", "a:https", "99999", "http://a", "../v1/kv", "api@", "a b"} {
		if got, err := ParseTarget(text, ""); err == nil {
			t.Errorf("%q: %+v, want an error", text, got)
		}
	}
}
