package manual

import (
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"unicode/utf16"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const (
	aclPage = "docs/acl.md"

	noToken = "has no Consul token"
	denied  = "lacks service:write"
)

// secured is a cluster with ACLs in both products. Its Consul also serves HTTPS
// to clients with a certificate, and HTTP on a Unix socket.
type secured struct {
	*cluster.Cluster
	// files are good for Consul's and Nomad's agents, and for their clients.
	files        endpoint.TLS
	httpsAddress string
	login        *loginStandIn
}

// It has a cluster of its own, so its parts are the parallel tests.
func TestSecuredCluster(t *testing.T) {
	files, port := consultest.NewCA(t).TLSFiles("server.dc1.consul", "client.global.nomad"), cluster.FreePort(t)
	s := secured{files: files, httpsAddress: fmt.Sprint("127.0.0.1:", port)}
	s.Cluster = cluster.Start(t, cluster.Config{ConsulACL: true, NoNomad: true, ConsulHCL: fmt.Sprintf(`
		verify_incoming_https = true
		ca_file   = %q
		cert_file = %q
		key_file  = %q
		ports { https = %d }
		addresses { http = "127.0.0.1 unix://@DIR@/consul.sock" }
		# No task may come by this.
		acl { tokens { default = "@CONSUL_TOKEN@" } }`, files.CAFile, files.CertFile, files.KeyFile, port)})
	s.login = newLoginStandIn(t, s.Cluster)
	s.AddNomad(t, cluster.NomadConfig{Server: true, ACL: true, HCL: s.login.serverHCL()}).WaitReady(t)
	addNamespace(t, s.Cluster, "prod")

	for name, test := range map[string]func(*testing.T, secured){
		"the plugin's token with rules": testPluginsToken,
		"a policy for many services":    testPluginsPolicy,
		"which token is used":           testWhichToken,
		"workload identity":             testWorkloadIdentity,
		"ways to reach Consul":          testWaysToReachConsul,
		"Nomad over mutual TLS":         testNomadOverTLS,
		"a rule is required":            testRequiredRule,
		"where secrets are":             testWhereSecretsAre,
		"a supplier's own Nomad token":  testSuppliersOwnToken,
		"the data page's volume":        testDataPagesVolume,
		"mistakes with Consul":          testMistakesWithConsul,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, s)
		})
	}
}

func (s secured) pagesPluginBlock(t *testing.T, token string) string {
	t.Helper()
	file := s.WriteFile(t, uniqueName("token"), token)
	testkit.Must(t, os.Chmod(file, 0o600))
	return replace(t, settings(t, codeBlock(t, aclPage, "token_file")), "/etc/nomad.d/leaf.token", file)
}

// serversIssuer turns that issuer on, and leaves its consul block open.
func (s secured) serversIssuer() string {
	return fmt.Sprintf("issuer = \"servers\"\nconsul {\nserver_tls { ca_file = %q }\n", s.files.CAFile)
}

func testPluginsToken(t *testing.T, s secured) {
	create := s.ConsulAgent.Command(t, "sh", "-c", `consul() { "$0" "$@"; }; `+codeBlock(t, aclPage, "consul acl token create"), cluster.ConsulBinary(t))
	out, err := create.CombinedOutput()
	secret := regexp.MustCompile(`SecretID: +(\S+)`).FindSubmatch(out)
	if secret == nil {
		t.Fatalf("create the token: %v: %s", err, out)
	}
	n := addNode(t, s.Cluster, cluster.NomadConfig{Plugin: s.pagesPluginBlock(t, string(secret[1]))})
	shop := job{namespace: "prod", id: "shop", service: "db", script: "env; echo end"}.run(t, n)
	wantOutcomes(t, n, map[string]outcome{
		"another job":       {job{namespace: "prod", id: "cart"}, noToken},
		"another namespace": {job{id: "shop"}, noToken},
	})
	wantCertificate(t, shop, "db")
	shop.WaitLog(t, "end\n", 1)
	equal(t, "whether the job sees the token", strings.Contains(shop.Stdout(), string(secret[1])), false)

	// alloc-exec is enough where Nomad takes the driver for one that confines.
	_, err = s.Nomad.ACLPolicies().Upsert(&nomad.ACLPolicy{Name: "exec", Rules: `namespace "prod" { capabilities = ["alloc-exec"] }`}, nil)
	testkit.Must(t, err)
	token, _, err := s.Nomad.ACLTokens().Create(&nomad.ACLToken{Type: "client", Policies: []string{"exec"}}, nil)
	testkit.Must(t, err)
	own := s.ServiceToken(t, "web").SecretID
	running := job{namespace: "prod", script: "exec sleep 1000", task: env("CONSUL_HTTP_TOKEN", own)}.start(t, n)
	operator, err := nomad.NewClient(&nomad.Config{Address: "http://" + n.client.HTTPAddr, SecretID: token.SecretID})
	testkit.Must(t, err)
	_, err = operator.Allocations().Exec(t.Context(), running.Alloc(t), "task", false, []string{"true"}, strings.NewReader(""), io.Discard, io.Discard, nil, nil)
	equal(t, fmt.Sprintf("whether alloc-exec is enough (%v)", err), err == nil, os.Geteuid() == 0 && n.client.Version.AtLeast(1, 8))
}

func testPluginsPolicy(t *testing.T, s secured) {
	token := s.PolicyToken(t, codeBlock(t, aclPage, "service_prefix")).SecretID
	plugin := strings.NewReplacer(`"shop"`, `"many-*"`, `["web", "db"]`, `["*"]`, "consul {", s.serversIssuer()).Replace(s.pagesPluginBlock(t, token))
	n := addNode(t, s.Cluster, cluster.NomadConfig{Plugin: plugin})
	wantOutcomes(t, n, map[string]outcome{
		"with the prefix": {job{namespace: "prod", id: "many-1", service: "shop-front"}, ""},
		"without it":      {job{namespace: "prod", id: "many-2"}, pluginDenied},
	})
}

// env is an env block, from names and values in turn.
func env(pairs ...string) string {
	var block strings.Builder
	for i := 0; i < len(pairs); i += 2 {
		fmt.Fprintf(&block, "%s = %q\n", pairs[i], pairs[i+1])
	}
	return "env {\n" + block.String() + "}"
}

func testWhichToken(t *testing.T, s secured) {
	const http, plain = "CONSUL_HTTP_TOKEN", "CONSUL_TOKEN"
	web, other := s.ServiceToken(t, "web").SecretID, s.ServiceToken(t, "other").SecretID
	n := addNode(t, s.Cluster, cluster.NomadConfig{
		// Nomad is told to pass the agent's variables on to tasks.
		Env:    []string{http + "=" + s.ServiceToken(t, "db").SecretID},
		HCL:    `client { options = { "env.denylist" = "NONE" } }`,
		Plugin: `allow { namespace = "default" job = "ruled-*" services = ["db", "web"] }`,
	})
	wantOutcomes(t, n, map[string]outcome{
		"the plugin's comes first":       {job{id: "ruled-1", service: "db", task: env(http, other)}, ""},
		"and no other after its refusal": {job{id: "ruled-2", task: env(http, web)}, pluginDenied},
		"then CONSUL_HTTP_TOKEN":         {job{task: env(http, web, plain, other)}, ""},
		"and not CONSUL_TOKEN after it":  {job{task: env(http, other, plain, web)}, denied},
		"nor the plugin's":               {job{service: "db", task: env(http, other)}, denied},
		"then CONSUL_TOKEN":              {job{task: env(plain, web)}, ""},
		"never an agent's own":           {job{service: "db"}, noToken},
	})
}

func inUTF16(text string) string {
	encoded, _ := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune("\ufeff"+text))) // takes any []uint16
	return string(encoded)
}

func testWaysToReachConsul(t *testing.T, s secured) {
	roots, err := os.ReadFile(s.files.CAFile)
	testkit.Must(t, err)
	caDir := filepath.Dir(s.WriteFile(t, "ca/roots.pem", inUTF16(strings.ReplaceAll(string(roots), "\n", "\r\n"))))
	token := s.ServiceToken(t, "web").SecretID
	tokenFile := s.WriteFile(t, "utf16.token", inUTF16(token+"\r\n"))
	const rule = "\n" + `allow { namespace = "default" job = "*" services = ["web"] }`
	variables := []string{
		"CONSUL_HTTP_ADDR=" + s.httpsAddress, "CONSUL_HTTP_SSL=true", "CONSUL_CAPATH=" + caDir, "CONSUL_HTTP_TOKEN_FILE=" + tokenFile,
		"CONSUL_CLIENT_CERT=" + s.files.CertFile, "CONSUL_CLIENT_KEY=" + s.files.KeyFile,
	}
	nodes := []node{
		launchNode(t, s.Cluster, cluster.NomadConfig{Plugin: fmt.Sprintf(`consul {
			address         = %q
			ca_file         = %q
			cert_file       = %q
			key_file        = %q
			tls_server_name = "server.dc1.consul"
			token_file      = %q
		}`, s.httpsAddress, caDir, s.files.CertFile, s.files.KeyFile, tokenFile) + rule}),
		launchNode(t, s.Cluster, cluster.NomadConfig{Plugin: rule, Env: append([]string{"CONSUL_TLS_SERVER_NAME=server.dc1.consul"}, variables...)}),
		// The block outranks the variable, which leads to no agent.
		launchNode(t, s.Cluster, cluster.NomadConfig{
			Plugin: fmt.Sprintf("consul {\naddress = \"unix://@DIR@/consul.sock\"\ntoken = %q\n}", token) + rule,
			Env:    []string{fmt.Sprint("CONSUL_HTTP_ADDR=127.0.0.1:", cluster.FreePort(t))},
		}),
	}
	unverified := launchNode(t, s.Cluster, cluster.NomadConfig{Env: append([]string{"CONSUL_HTTP_SSL_VERIFY=false"}, variables...)})
	for _, n := range nodes {
		n.waitHealthy(t)
		wantCertificate(t, job{}.run(t, n), "web")
	}
	unverified.waitHealth(t, false, "tls_server_name")
}

func testNomadOverTLS(t *testing.T, s secured) {
	testkit.NeedRoot(t, needsMount)
	port := cluster.FreePort(t)
	n := launchNode(t, s.Cluster, cluster.NomadConfig{
		HCL: fmt.Sprintf(`
			ports { http = %d }
			tls {
			  http                = true
			  verify_https_client = true
			  ca_file             = %q
			  cert_file           = %q
			  key_file            = %q
			}`, port, s.files.CAFile, s.files.CertFile, s.files.KeyFile),
		Plugin: s.serversIssuer() + "}" + fmt.Sprintf(`
			nomad {
			  address         = "127.0.0.1:%d"
			  ca_file         = %q
			  cert_file       = %q
			  key_file        = %q
			  tls_server_name = "client.global.nomad"
			  token_file      = %q
			}`, port, s.files.CAFile, s.files.CertFile, s.files.KeyFile, s.WriteFile(t, "nomad.token", s.NomadToken)),
	})
	n.waitHealthy(t)
	supplier := supplying("app", "nobody", "signal")
	supplier.task += env("CONSUL_HTTP_TOKEN", s.ServiceToken(t, "web").SecretID)
	supplied := n.run(t, supplier.hcl())
	app := supplied.Task(t, "app")
	wantOutput(t, app, "start\n")
	n.renew(t, supplied.Task(t, "task"))
	wantOutput(t, app, "start\nhangup\n")
}
