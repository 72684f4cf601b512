package cli

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/discover"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

// listedServer is one element of the output of servers -json.
type listedServer struct {
	Address string `json:"address"`
	Host    string `json:"host"`
	Port    int    `json:"port"`
}

func runServers(ctx context.Context, c *console, args []string) error {
	f := c.newFlags("servers", "[-consul] [-region R] [-service NAME] [-json | -ips]",
		"Prints the Nomad servers that answer from this host, by the addresses where they advertise RPC.\n"+
			"It asks the Consul agent that the CONSUL_* variables name, and needs no Nomad token.")
	ofConsul := f.Bool("consul", false, "List Consul's servers instead")
	region := f.String("region", "", "The Nomad `region` (default: NOMAD_REGION, else global)")
	service := f.String("service", "", "The `name` under which Nomad's servers register in Consul (default: nomad)")
	asJSON := f.Bool("json", false, "Print JSON")
	ips := f.Bool("ips", false, `Print IP addresses alone, on one line, for retry_join = ["exec=..."]`)
	if _, err := f.parse(args, 0, 0); err != nil {
		return err
	}
	switch {
	case *asJSON && *ips:
		return f.usagef("-json and -ips exclude each other")
	case *ofConsul && *region+*service != "":
		return f.usagef("-region and -service are for Nomad's servers, and do not go with -consul")
	}

	ep, err := config.ConsulFromEnv(os.Getenv)
	if err != nil {
		return err
	}
	agent, err := consulapi.New(ep)
	if err != nil {
		return err
	}
	var candidates []discover.Server
	if *ofConsul {
		candidates, err = findConsulServers(ctx, agent.Client)
	} else {
		candidates, err = findNomadServers(ctx, agent.Client, *service, *region)
	}
	if err != nil {
		return fmt.Errorf("find the servers through Consul at %s: %w", ep.Address, err)
	}
	if _, err := discover.Reachable(candidates); err != nil {
		return err
	}
	live := liveServers(c, candidates)
	switch {
	case *asJSON:
		return c.printJSON(live)
	case *ips:
		return printServerIPs(ctx, c, live, !*ofConsul)
	}
	for _, server := range live {
		if _, err := fmt.Fprintln(c.stdout, printable.Line(server.Address)); err != nil {
			return err
		}
	}
	return nil
}

func findNomadServers(ctx context.Context, agent *api.Client, service, region string) ([]discover.Server, error) {
	// Only the TLS files are wanted, and they count only beside an https address.
	nomad, err := config.NomadFromEnv(func(name string) string {
		if name == "NOMAD_ADDR" {
			return "https://unused"
		}
		return os.Getenv(name)
	})
	if err != nil {
		return nil, err
	}
	return discover.Nomad{
		Consul:  agent,
		Service: cmp.Or(service, "nomad"),
		Region:  cmp.Or(region, os.Getenv("NOMAD_REGION"), "global"),
		TLS:     nomad.TLS,
	}.Find(ctx)
}

func findConsulServers(ctx context.Context, agent *api.Client) ([]discover.Server, error) {
	finder := discover.Consul{Agent: agent}
	members, err := finder.List(ctx, "")
	if err != nil {
		return nil, neterr.Plain(err)
	}
	return discover.Probe(ctx, members.Addresses, func(ctx context.Context, address string) error {
		if members.UseTLS {
			// No variable names the files for the RPC port, and gossip has
			// already confirmed the role and the datacenter.
			return discover.Connects(ctx, address)
		}
		return finder.Probe(ctx, members.Datacenter, address)
	}), nil
}

func liveServers(c *console, candidates []discover.Server) (live []listedServer) {
	for _, server := range candidates {
		if server.Err != nil {
			c.warnf("left out %s: %v", server.Address, server.Err)
			continue
		}
		// Both parse, since the address was dialled.
		host, portText, _ := net.SplitHostPort(server.Address)
		port, _ := strconv.Atoi(portText)
		live = append(live, listedServer{Address: server.Address, Host: host, Port: port})
	}
	return live
}

// printServerIPs suits Nomad's retry_join, which takes neither names nor ports.
func printServerIPs(ctx context.Context, c *console, servers []listedServer, ofNomad bool) error {
	const assumedPort = 4647
	var ips []string
	for _, server := range servers {
		resolved, err := net.DefaultResolver.LookupHost(ctx, server.Host)
		if err != nil {
			return err
		}
		ips = append(ips, resolved...)
		if ofNomad && server.Port != assumedPort {
			c.warnf("retry_join will dial port %d, but this server is at %s", assumedPort, server.Address)
		}
	}
	slices.Sort(ips)
	_, err := fmt.Fprintln(c.stdout, strings.Join(slices.Compact(ips), " "))
	return err
}
