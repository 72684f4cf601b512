package examples_test

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	consul "github.com/hashicorp/consul/api"
	"golang.org/x/crypto/bcrypt"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func testPrometheus(t *testing.T, s stage) {
	hash, err := bcrypt.GenerateFromPassword([]byte("secret"), bcrypt.MinCost)
	testkit.Must(t, err)
	mesh.PutVariable(t, s.Cluster, "prometheus", "hash", string(hash))
	login := "Basic " + base64.StdEncoding.EncodeToString([]byte("caller:secret"))

	var scraper atomic.Pointer[x509.Certificate]
	target := tls.NewListener(testkit.Listen(t), &tls.Config{ClientAuth: tls.RequireAnyClientCert, GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
		path := s.caller.Task.Path("secrets/tls/combined.pem")
		pair, err := tls.LoadX509KeyPair(path, path)
		return &pair, err
	}})
	meshtest.ServeHTTP(t, target, func(_ http.ResponseWriter, r *http.Request) { scraper.Store(r.TLS.PeerCertificates[0]) })
	task := s.run(t, "prometheus", "target="+target.Addr().String(), "service=caller").Task(t, "prometheus")
	waitForScrape := func() {
		t.Helper()
		cluster.Until(t, "a scrape with the current certificate", func() bool { return task.Certificate(t).Leaf.Equal(scraper.Load()) })
	}
	task.WaitRunning(t)
	as := func(peer mesh.Peer, authorization string) mesh.Call {
		return func() (mesh.Reply, error) {
			return mesh.Get(task.Addr(t, "https")+"/api/v1/targets", peer.TLS(t, "prometheus"), authorization)
		}
	}
	const up = `"health":"up"`
	before := mesh.WaitFor(t, up, as(s.caller, login))
	waitForScrape()
	mesh.WantRefused(t, "a client without a certificate", "", as(s.caller.WithoutCertificate(), login))
	mesh.WaitFor(t, "401", as(s.stranger, ""))

	s.rotate()
	mesh.WaitForRenewal(t, task, before.Served, up, as(s.caller, login))
	waitForScrape()
	s.wantReloadCheckOK(t, task)
	wantNoRestart(t, task)
}

// A real Prometheus scrapes the plugin, and each of the dashboard's queries must find a series there.
func testDashboard(t *testing.T, s stage) {
	_, _, err := s.Consul.ConfigEntries().Set(&consul.ServiceConfigEntry{Kind: consul.ServiceDefaults, Name: "echo", Protocol: "http"}, nil)
	testkit.Must(t, err)
	program, in, out := meshtest.ServeHTTP(t, testkit.Listen(t), meshtest.Named("echo")), cluster.FreePort(t), cluster.FreePort(t)
	testkit.Must(t, s.Consul.Agent().ServiceRegister(&consul.AgentServiceRegistration{Name: "echo", Port: in, Connect: &consul.AgentServiceConnect{Native: true}}))
	job := s.Run(t, strings.ReplaceAll(fmt.Sprintf(`job "echo" {;group "g" {;task "proxy" {;driver = "leaf";config {;service = "echo";proxy {;`+
		`inbound {;listen = "127.0.0.1:%d";to = %d;};upstream {;service = "echo";listen = %d;users = ["root"];};};};};`+
		`task "checked" {;driver = "leaf";config {;service = "echo";command = "/bin/sleep";args = ["1000"];change_mode = "noop";reload_check { address = %[1]d };};};};}`,
		in, program.Port(), out), ";", "\n"))
	job.Task(t, "proxy").WaitRunning(t)
	call := plainHTTP(fmt.Sprint("127.0.0.1:", out))

	address := fmt.Sprint("127.0.0.1:", cluster.FreePort(t))
	config := s.WriteFile(t, "prometheus/config.yml", fmt.Sprintf("scrape_configs: [{job_name: leaf, scrape_interval: 1s, static_configs: [{targets: [%q]}]}]", s.metrics))
	s.Spawn(t, "prometheus", cluster.Host{}, "prometheus", "--config.file", config, "--storage.tsdb.path", filepath.Dir(config), "--web.listen-address", address)
	s.rotate()

	// These stand for Grafana, with "All" chosen for each variable.
	variables := strings.NewReplacer("$__rate_interval", "5m", "$instance", ".*", "$namespace", ".*", "$job_id", ".*")
	for _, query := range dashboardQueries(t) {
		mesh.WaitFor(t, `"result":[{`, func() (mesh.Reply, error) {
			if _, err := call(); err != nil {
				return mesh.Reply{}, err
			}
			reply, err := plainHTTP(address + "/api/v1/query?query=" + url.QueryEscape(variables.Replace(query)))()
			reply.Text = query + ": " + reply.Text
			return reply, err
		})
	}
}

func dashboardQueries(t *testing.T) (queries []string) {
	var dashboard struct {
		Panels []struct {
			Title, Type string
			Targets     []struct{ Expr string }
		}
		Templating struct {
			List []struct{ Type, Query string }
		}
	}
	text, err := os.ReadFile("../../example/dashboard.json")
	testkit.Must(t, err)
	testkit.Must(t, json.Unmarshal(text, &dashboard))
	for _, panel := range dashboard.Panels {
		if len(panel.Targets) == 0 && panel.Type != "row" {
			t.Errorf("the panel %q has no query", panel.Title)
		}
		for _, target := range panel.Targets {
			queries = append(queries, target.Expr)
		}
	}
	for _, variable := range dashboard.Templating.List {
		if arguments, ok := strings.CutPrefix(variable.Query, "label_values("); ok {
			series, label, _ := strings.Cut(strings.TrimSuffix(arguments, ")"), ", ")
			queries = append(queries, strings.Replace(series, "{", "{"+label+`!="",`, 1))
		}
	}
	if len(queries) == 0 {
		t.Fatal("found no query")
	}
	return queries
}
