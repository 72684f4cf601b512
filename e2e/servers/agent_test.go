package servers

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/node"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// consulTLS returns the settings of an agent that demands client certificates
// on its RPC and HTTPS ports.
func consulTLS(files endpoint.TLS) string {
	return fmt.Sprintf(`
verify_incoming        = true
verify_outgoing        = true
verify_server_hostname = true
ca_file                = %q
cert_file              = %q
key_file               = %q
`, files.CAFile, files.CertFile, files.KeyFile)
}

func hasIPv6Loopback() bool {
	listener, err := net.Listen("tcp", "[::1]:0")
	return err == nil && listener.Close() == nil
}

func issue(t *testing.T, name config.Issuer, settings config.Consul) error {
	settings.Domain, settings.Transport = "consul", config.TransportRPC
	client, want := node.NewIssuer(issuer.Options{Plugin: config.Plugin{Issuer: name, Consul: settings}}), identity.Spec{Service: "web"}
	roots, err := client.Roots(t.Context())
	if err != nil {
		return err
	}
	leaf, err := client.Issue(t.Context(), issuer.Request{Spec: want, Credential: issuer.Credential{Token: "anonymous"}})
	if err == nil {
		_, err = identity.Check(leaf, roots, want, time.Now())
	}
	return err
}

func TestEveryWayToReachConsul(t *testing.T) {
	ca, httpsPort, httpAddresses := consultest.NewCA(t), cluster.FreePort(t), "127.0.0.1 unix://@DIR@/consul.sock"
	if hasIPv6Loopback() {
		httpAddresses += " ::1"
	}
	c := cluster.Start(t, cluster.Config{NoNomad: true, ConsulHCL: consulTLS(ca.TLSFiles("server.dc1.consul", "localhost")) + fmt.Sprintf(`
addresses { http = %q }
ports { https = %d }`, httpAddresses, httpsPort)})

	files, foreign := ca.TLSFiles("client.dc1.consul"), consultest.NewCA(t).TLSFiles()
	named := files
	named.ServerName = "server.dc1.consul"
	plain := endpoint.Endpoint{Address: "http://" + c.ConsulAgent.HTTPAddr}
	secure := func(host string, tls endpoint.TLS) config.Consul {
		return config.Consul{Endpoint: endpoint.Endpoint{Address: fmt.Sprintf("https://%s:%d", host, httpsPort), TLS: tls}}
	}
	at := func(address string) config.Consul {
		return config.Consul{Endpoint: endpoint.Endpoint{Address: address}}
	}
	byName := []string{"localhost:" + portOf(c.ConsulAgent.RPCAddr)}
	const agent, servers = config.IssuerAgent, config.IssuerServers

	for name, tc := range map[string]struct {
		issuer   config.Issuer
		settings config.Consul
		want     string // in the error's fix, if there is to be an error
	}{
		"Unix socket":                {agent, at("unix://" + c.Dir + "/consul.sock"), ""},
		"IPv6":                       {agent, at("http://[::1]:" + portOf(c.ConsulAgent.HTTPAddr)), ""},
		"mutual TLS":                 {agent, secure("localhost", files), ""},
		"mutual TLS by server name":  {agent, secure("127.0.0.1", named), ""},
		"HTTPS under another name":   {agent, secure("127.0.0.1", files), "tls_server_name"},
		"HTTPS from another CA":      {agent, secure("localhost", foreign), "ca_file"},
		"HTTPS with no certificate":  {agent, secure("localhost", endpoint.TLS{CAFile: files.CAFile}), "cert_file"},
		"HTTP to the HTTPS port":     {agent, at(fmt.Sprint("http://127.0.0.1:", httpsPort)), "https://"},
		"HTTPS to the HTTP port":     {agent, at("https://" + c.ConsulAgent.HTTPAddr), "serves HTTPS"},
		"RPC with mutual TLS":        {servers, config.Consul{Endpoint: plain, ServerTLS: &files}, ""},
		"RPC to a listed host name":  {servers, config.Consul{Endpoint: plain, ServerTLS: &files, Servers: byName}, ""},
		"RPC with no server_tls":     {servers, config.Consul{Endpoint: plain}, "add a server_tls block"},
		"plain RPC to a listed host": {servers, config.Consul{Endpoint: plain, Servers: byName}, "server_tls"},
		"RPC with no certificate":    {servers, config.Consul{Endpoint: plain, ServerTLS: &endpoint.TLS{CAFile: files.CAFile}}, "cert_file"},
		"RPC from another CA":        {servers, config.Consul{Endpoint: plain, ServerTLS: &foreign}, "ca_file"},
	} {
		t.Run(name, func(t *testing.T) {
			if name == "IPv6" && !hasIPv6Loopback() {
				t.Skip("this machine has no IPv6 loopback")
			}
			err := issue(t, tc.issuer, tc.settings)
			if (err == nil) != (tc.want == "") {
				t.Fatalf("got %v, want %q", err, tc.want)
			}
			if err == nil {
				return
			}
			if problem, fix := errfix.Split(err); !strings.Contains(fix, tc.want) {
				t.Errorf("%q has the fix %q, want one with %q", problem, fix, tc.want)
			}
		})
	}
	t.Run("servers command", func(t *testing.T) {
		wantServers(t, c, c.ConsulAgent.Process, nil, c.ConsulAgent.RPCAddr, "-consul")
	})
	t.Run("watch through a restore", func(t *testing.T) { watchFollowsARestore(t, c) })
}

// watchFollowsARestore holds Consul to what the fake assumes: that a restore
// ends the watch in flight.
func watchFollowsARestore(t *testing.T, c *cluster.Cluster) {
	const wellBeforeTheWaitEnds = 15 * time.Second
	snapshot, _, err := c.Consul.Snapshot().Save(nil)
	testkit.Must(t, err)
	defer snapshot.Close()
	saved, err := io.ReadAll(snapshot)
	testkit.Must(t, err)
	c.RotateCA(t)

	var blocked atomic.Bool
	proxy := cluster.NewHTTPProxy(t, c.ConsulAgent.HTTPAddr)
	proxy.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		blocked.Store(r.URL.Query().Has("index"))
		next.ServeHTTP(w, r)
	})
	client := consul.New(issuer.Options{Plugin: config.Plugin{Consul: config.Consul{Endpoint: endpoint.Endpoint{Address: "http://" + proxy.Addr}}}})
	ctx, cancel := context.WithCancel(t.Context())
	var wg sync.WaitGroup
	defer wg.Wait()
	defer cancel()
	wg.Go(func() { client.Watch(ctx, func(*identity.Roots) {}, func(issuer.Health) {}) })
	cluster.Eventually(t, "the watch to block", func() error {
		if !blocked.Load() {
			return errors.New("it has sent no index")
		}
		return nil
	})

	testkit.Must(t, c.Consul.Snapshot().Restore(nil, bytes.NewReader(saved)))
	cluster.Within(t, wellBeforeTheWaitEnds, "the watch to report the restored roots", func() error {
		roots, err := client.Roots(ctx)
		if err == nil && len(roots.Certificates()) != 1 {
			return fmt.Errorf("it has %d", len(roots.Certificates()))
		}
		return err
	})
}
