package manual

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"sync"
	"testing"

	consul "github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

// loginStandIn answers the JWT login, which Consul 1.7 lacks, by the binding rule
// of the ACL page. It follows agent/consul/auth/binder.go of Consul 1.21: the bound
// name is put in lower case, and one that is not valid fails the whole login.
//
// Real Consul judges both the selector, as a filter on a node that has the claims
// as its metadata, and the name.
type loginStandIn struct {
	consul             *consul.Client
	address            string
	selector, bindName string
	// audiences holds the latest audience of each job.
	audiences sync.Map
}

func newLoginStandIn(t *testing.T, c *cluster.Cluster) *loginStandIn {
	command := codeBlock(t, aclPage, "binding-rule create")
	rule := regexp.MustCompile(`(?s)-selector '(.*)' .*-bind-type service -bind-name '(.*)'`).FindStringSubmatch(command)
	if rule == nil {
		t.Fatalf("no selector and name in:\n%s", command)
	}
	proxy := cluster.NewHTTPProxy(t, c.ConsulAgent.HTTPAddr)
	l := &loginStandIn{consul: c.Consul, address: proxy.Addr, selector: rule[1], bindName: rule[2]}
	proxy.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.URL.Path != "/v1/acl/login" {
			next.ServeHTTP(w, r)
		} else if token, err := l.logIn(r); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
		} else {
			_ = json.NewEncoder(w).Encode(token) // Nomad reports a broken reply
		}
	})
	return l
}

const serversAudience = "from-the-servers"

func (l *loginStandIn) serverHCL() string {
	return fmt.Sprintf("consul {\ntask_identity {\naud = [%q]\nttl = \"1h\"\n}\n}", serversAudience)
}

type claims struct {
	Audience  string `json:"aud"`
	Namespace string `json:"nomad_namespace"`
	JobID     string `json:"nomad_job_id"`
}

func readClaims(r *http.Request) (c claims, err error) {
	var login consul.ACLLoginParams
	if err := json.NewDecoder(r.Body).Decode(&login); err != nil {
		return c, err
	}
	parts := strings.Split(login.BearerToken, ".")
	if len(parts) != 3 {
		return c, errors.New("the bearer token is not a JWT")
	}
	err = json.NewDecoder(base64.NewDecoder(base64.RawURLEncoding, strings.NewReader(parts[1]))).Decode(&c)
	return c, err
}

func (l *loginStandIn) logIn(r *http.Request) (*consul.ACLToken, error) {
	c, err := readClaims(r)
	if err != nil {
		return nil, err
	}
	l.audiences.Store(c.JobID, c.Audience)
	name := uniqueName("claims")
	meta := map[string]string{"nomad_namespace": c.Namespace, "nomad_job_id": c.JobID}
	if _, err := l.consul.Catalog().Register(&consul.CatalogRegistration{Node: name, Address: "127.0.0.1", NodeMeta: meta}, nil); err != nil {
		return nil, err
	}
	filter := fmt.Sprintf("Node == %q and (%s)", name, strings.ReplaceAll(l.selector, "value", "Meta"))
	selected, _, err := l.consul.Catalog().Nodes(&consul.QueryOptions{Filter: filter})
	if err != nil {
		return nil, err
	}
	// Nomad's own rule for tasks gives every login a token, which cannot write.
	token := &consul.ACLToken{}
	if len(selected) > 0 {
		service := strings.ToLower(strings.ReplaceAll(l.bindName, "${value.nomad_job_id}", c.JobID))
		token.ServiceIdentities = []*consul.ACLServiceIdentity{{ServiceName: service}}
	}
	token, _, err = l.consul.ACL().TokenCreate(token, nil)
	return token, err
}

func testWorkloadIdentity(t *testing.T, s secured) {
	if !s.Server.Version.AtLeast(1, 8) {
		t.Skipf("Nomad %s gives tasks no token from a workload identity", s.Server.Version)
	}
	n := addNode(t, s.Cluster, cluster.NomadConfig{HCL: fmt.Sprintf("consul { address = %q }", s.login.address)})
	pagesJob := replace(t, codeBlock(t, aclPage, "identity {"), "/usr/local/bin/web", writeProgram(t, s.Cluster, "web", "exec sleep 1000"))
	identity := regexp.MustCompile(`(?s)consul \{\}.*?identity \{.*?\}`).FindString(pagesJob)
	inProd := func(id, service string) job { return job{namespace: "prod", id: id, service: service, task: identity} }

	web := n.run(t, pagesJob)
	nightly := inProd("nightly", "nightly")
	nightly.more = parameterized
	dispatched := launch(t, s.Cluster, n.run(t, nightly.hcl()), parameterized)
	yearly := inProd("yearly", "yearly")
	yearly.more = periodic
	forced := launch(t, s.Cluster, n.run(t, yearly.hcl()), periodic)
	// Jobs of other drivers log in through the same rule.
	var bystanders []*cluster.Job
	for _, id := range []string{"api.v2", "-api", "team/api", strings.Repeat("a", 300)} {
		spec := s.Parse(t, inGroup(replace(t, rawExec("app", "echo ran; "+idle), "config {", identity+"\nconfig {")))
		spec.ID, spec.Name, spec.Namespace = &id, &id, new("prod")
		bystanders = append(bystanders, n.submit(t, spec))
	}
	cases := map[string]outcome{
		"another job's service": {inProd("thief", "web"), denied},
		"an ID in another case": {inProd("WEB", "web"), denied},
		"another namespace":     {job{id: "web", task: identity}, denied},
	}
	brief := outcome{job{namespace: "prod", id: "brief", service: "brief", task: "consul {}"}, noToken}
	if s.Server.Version.AtLeast(1, 10) {
		brief.refusal = ""
	}
	cases["the servers' identity"] = brief
	wantOutcomes(t, n, cases)

	wantCertificate(t, web.Task(t, "web"), "web")
	wantCertificate(t, dispatched.Task(t, "task"), "nightly")
	wantCertificate(t, forced.Task(t, "task"), "yearly")
	audience, _ := s.login.audiences.Load("nightly")
	equal(t, "the audience of the page's identity block", fmt.Sprint(audience), "consul.io")
	for _, bystander := range bystanders {
		wantOutput(t, bystander.Task(t, "app"), "ran\n")
	}
}
