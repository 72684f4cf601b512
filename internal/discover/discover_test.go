package discover

import (
	"context"
	"errors"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
)

func newAgent(t *testing.T) (*consultest.Agent, *api.Client) {
	t.Helper()
	a := consultest.NewAgent(t)
	client, err := consulapi.New(endpoint.Endpoint{Address: "http://" + a.Addr})
	if err != nil {
		t.Fatal(err)
	}
	return a, client.Client
}

func wantError(t *testing.T, err error, want string) {
	t.Helper()
	if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
		t.Errorf("got the error %v, want %q", err, want)
	}
}

func TestConsulServersComeFromLiveMembersTags(t *testing.T) {
	t.Parallel()
	a, client := newAgent(t)
	const alive, failed = 1, 4
	add := func(address string, status int, tags ...string) {
		member := api.AgentMember{Name: address, Addr: address, Port: 8301, Status: status, Tags: map[string]string{"role": "consul", "dc": "dc1", "port": "9300"}}
		for pair := range slices.Chunk(tags, 2) {
			member.Tags[pair[0]] = pair[1]
		}
		a.AddMember(member)
	}
	_, err := Consul{Agent: client}.List(t.Context(), "")
	wantError(t, err, "no live server")
	add("192.0.2.1", alive)
	_, err = Consul{Agent: client, Settings: config.Consul{Transport: config.TransportGRPC}}.List(t.Context(), "")
	wantError(t, err, "Consul 1.13")

	add("2001:db8::1", alive, "grpc_port", "8502", "grpc_tls_port", "8503")
	add("192.0.2.2", alive, "grpc_port", "8502", "port", "not a number")
	add("192.0.2.3", failed, "grpc_port", "8502")
	add("192.0.2.4", alive, "dc", "another")
	add("192.0.2.5", alive, "role", "node")
	for _, tc := range []struct {
		settings config.Consul
		want     []string
	}{
		{config.Consul{}, []string{"192.0.2.1:9300", "[2001:db8::1]:9300"}},
		{config.Consul{Transport: config.TransportGRPC}, []string{"[2001:db8::1]:8502", "192.0.2.2:8502"}},
		{config.Consul{Transport: config.TransportGRPC, ServerTLS: &endpoint.TLS{}}, []string{"[2001:db8::1]:8503", "192.0.2.2:8502"}},
	} {
		members, err := Consul{Agent: client, Settings: tc.settings}.List(t.Context(), "")
		if err != nil || members.Datacenter != "dc1" || !slices.Equal(members.Addresses, tc.want) {
			t.Errorf("got %+v (%v), want %v", members, err, tc.want)
		}
	}
}

func TestNomadServersComeFromTheCatalogsRPCEntries(t *testing.T) {
	t.Parallel()
	a, client := newAgent(t)
	a.SetFaults(consultest.Faults{NoLeader: true})
	finder := Nomad{Consul: client, Service: "nomad", Region: "global"}
	_, err := finder.Find(t.Context())
	wantError(t, err, "server_service_name")

	add := func(id, tag, node, service string, options consultest.ServerOptions) (port string, stop func()) {
		address, stop := consultest.NewNomadServer(t, options)
		_, port, _ = net.SplitHostPort(address)
		number, _ := strconv.Atoi(port)
		a.Register(api.CatalogService{ServiceName: "nomad", ServiceID: id, ServiceTags: []string{tag}, Address: node, ServiceAddress: service, ServicePort: number})
		return port, stop
	}
	const id, here, notHere = "_nomad-server-x", "127.0.0.1", "127.0.0.2"
	ours := consultest.ServerOptions{}
	byService, _ := add(id, "rpc", notHere, here, ours)
	byNode, _ := add(id, "rpc", here, "", ours)
	byName, _ := add(id, "rpc", notHere, "localhost", ours)
	add(id, "serf", here, here, ours)
	add("_nomad-task-1-group-nomad", "rpc", here, here, ours)
	add(id, "rpc", here, here, consultest.ServerOptions{Home: "eu"})
	add(id, "rpc", here, here, consultest.ServerOptions{Home: "eu", Federated: true})
	_, stop := add(id, "rpc", here, here, ours)
	stop()

	servers, err := finder.Find(t.Context())
	wantError(t, err, "")
	live, _ := Reachable(servers)
	want := []string{here + ":" + byService, here + ":" + byNode, "localhost:" + byName}
	slices.Sort(live)
	if slices.Sort(want); !slices.Equal(live, want) {
		t.Errorf("found %v, want %v", servers, want)
	}
}

func TestNomadProbeUnderTLS(t *testing.T) {
	t.Parallel()
	ca := consultest.NewCA(t)
	files := ca.TLSFiles("client.global.nomad")
	caOnly := endpoint.TLS{CAFile: files.CAFile}
	named := consultest.ServerOptions{TLS: ca.MutualTLS("server.global.nomad")}
	foreign := consultest.ServerOptions{Home: "eu", TLS: ca.MutualTLS("server.eu.nomad")}
	for name, tc := range map[string]struct {
		server consultest.ServerOptions
		ours   endpoint.TLS
		want   string
	}{
		"mutual":                    {named, files, ""},
		"no region in its name":     {consultest.ServerOptions{TLS: ca.MutualTLS("nomad.example")}, files, ""},
		"no certificate of our own": {named, caOnly, ""},
		"TLS on HTTP alone":         {consultest.ServerOptions{}, files, ""},
		"another region":            {foreign, files, `not a server of region "global"`},
		"another region, unasked":   {foreign, caOnly, "NOMAD_CLIENT_CERT"},
		"another CA":                {named, consultest.NewCA(t).TLSFiles(), "check Nomad's CA file"},
		"no files":                  {named, endpoint.TLS{}, "NOMAD_CACERT"},
	} {
		t.Run(name, func(t *testing.T) {
			address, _ := consultest.NewNomadServer(t, tc.server)
			wantError(t, Nomad{Region: "global", TLS: tc.ours}.Probe(t.Context(), address), tc.want)
		})
	}
}

func TestProbeTellsTheWrongKindOfPort(t *testing.T) {
	t.Parallel()
	a, _ := newAgent(t)
	server := a.AddServer(consultest.ServerOptions{})
	if (Nomad{Region: "global"}).Probe(t.Context(), server.RPCAddr) == nil {
		t.Error("Consul's RPC port passed for Nomad's")
	}
	if (Consul{}).Probe(t.Context(), "dc1", server.GRPCAddr) == nil {
		t.Error("a gRPC port passed for an RPC port")
	}
	wantError(t, Consul{Settings: config.Consul{Transport: config.TransportGRPC}}.Probe(t.Context(), "dc1", a.Addr), "not a gRPC port")
}

func TestProbesRunTogetherAndFailuresReadAsOne(t *testing.T) {
	t.Parallel()
	var begun sync.WaitGroup
	begun.Add(3)
	servers := Probe(t.Context(), []string{"c:1", "a:1", "b:1", "a:1"}, func(context.Context, string) error {
		begun.Done()
		begun.Wait()
		return errors.New("refused")
	})
	_, err := Reachable(servers)
	wantError(t, err, "no server is reachable: a:1, b:1, c:1: refused")
}
