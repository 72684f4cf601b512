package discover

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"strconv"
	"syscall"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/discover/serverrpc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
)

// ErrHiddenByACLs means that the agent listed no member, not even itself.
var ErrHiddenByACLs = errfix.With(errors.New("ACLs hide every member of the Consul cluster from this token"),
	`grant it node_prefix "" { policy = "read" }`)

// ClearTextRisk returns a warning if tokens may go in clear text to servers that
// have TLS. Only the member list says whether they do, and configured servers
// replace it.
func ClearTextRisk(settings config.Consul) error {
	if len(settings.Servers) == 0 || settings.ServerTLS != nil {
		return nil
	}
	return errfix.With(errors.New("tokens go in clear text to the servers listed in the plugin's consul block"),
		"if those servers have TLS, add a server_tls block there")
}

// Consul finds the servers of a Consul agent's datacenter. It reads the member
// list and not the catalog, where any job can register a service named consul.
type Consul struct {
	Agent    *api.Client
	Settings config.Consul
}

// Members is where a datacenter's servers say that they can be reached.
type Members struct {
	Datacenter string
	// Addresses are for the configured transport.
	Addresses []string
	// UseTLS is set if a server advertises TLS.
	UseTLS bool
}

// List returns the configured servers, or else the live ones among the agent's
// members. An empty token means the client's own.
func (c Consul) List(ctx context.Context, token string) (Members, error) {
	options := (&api.QueryOptions{Token: token}).WithContext(ctx)
	if len(c.Settings.Servers) > 0 {
		datacenter, err := c.localDatacenter(options)
		return Members{Datacenter: datacenter, Addresses: c.Settings.Servers}, err
	}
	var members []api.AgentMember
	if _, err := c.Agent.Raw().Query("/v1/agent/members", &members, options); err != nil {
		return Members{}, err
	}
	if len(members) == 0 {
		return Members{}, ErrHiddenByACLs
	}
	datacenter := members[0].Tags["dc"]
	for _, member := range members {
		if member.Tags["dc"] != datacenter {
			var err error
			if datacenter, err = c.localDatacenter(options); err != nil {
				return Members{}, err
			}
			break
		}
	}
	return c.serversAmong(members, datacenter)
}

// localDatacenter needs no rights, unlike /v1/agent/self. Consul sorts the list
// by distance, so its own comes first.
func (c Consul) localDatacenter(options *api.QueryOptions) (string, error) {
	var datacenters []string
	if _, err := c.Agent.Raw().Query("/v1/catalog/datacenters", &datacenters, options); err != nil {
		return "", err
	}
	if len(datacenters) == 0 {
		return "", errors.New("the agent knows of no datacenter")
	}
	return datacenters[0], nil
}

func (c Consul) serversAmong(members []api.AgentMember, datacenter string) (Members, error) {
	const alive = 1
	found, servers := Members{Datacenter: datacenter}, 0
	for _, member := range members {
		if member.Status != alive || member.Tags["role"] != "consul" || member.Tags["dc"] != datacenter {
			continue
		}
		servers++
		portTag := c.port(member.Tags)
		found.UseTLS = found.UseTLS || member.Tags["use_tls"] == "1" || portTag != "" && portTag == member.Tags["grpc_tls_port"]
		if port, err := strconv.ParseUint(portTag, 10, 16); err == nil && port != 0 && member.Addr != "" {
			found.Addresses = append(found.Addresses, net.JoinHostPort(member.Addr, strconv.FormatUint(port, 10)))
		}
	}
	switch {
	case len(found.Addresses) > 0:
		return found, nil
	case servers == 0:
		return Members{}, errfix.With(errors.New("the agent lists no live server"), "check that it has joined them, and that the token may read their nodes")
	case c.Settings.Transport == config.TransportGRPC:
		return Members{}, errfix.With(errors.New("no server advertises a gRPC port"),
			`set ports.grpc_tls or ports.grpc on servers of Consul 1.13 or later; otherwise set transport = "rpc"`)
	}
	return Members{}, errors.New("no server advertises an RPC port")
}

func (c Consul) port(tags map[string]string) string {
	switch {
	case c.Settings.Transport != config.TransportGRPC:
		return tags["port"]
	case c.Settings.ServerTLS != nil:
		// Consul 1.13 has one gRPC port, with or without TLS.
		return cmp.Or(tags["grpc_tls_port"], tags["grpc_port"])
	}
	return cmp.Or(tags["grpc_port"], tags["grpc_tls_port"])
}

// TLSConfig returns what verifies a server of the datacenter, or nil if the
// servers take plain text.
func (c Consul) TLSConfig(datacenter string) (*tls.Config, error) {
	if c.Settings.ServerTLS == nil {
		return nil, nil
	}
	tlsConfig, err := c.Settings.ServerTLS.ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("server_tls: %w", err)
	}
	tlsConfig.ServerName = cmp.Or(tlsConfig.ServerName, "server."+datacenter+"."+c.Settings.Domain)
	return tlsConfig, nil
}

// Probe checks that a server of the datacenter answers at address, over the
// configured transport. It changes nothing.
func (c Consul) Probe(ctx context.Context, datacenter, address string) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	tlsConfig, err := c.TLSConfig(datacenter)
	if err != nil {
		return err
	}
	if c.Settings.Transport == config.TransportGRPC {
		return c.Explain(probeGRPC(ctx, address, tlsConfig))
	}
	conn, err := serverrpc.Dial(ctx, serverrpc.Consul, address, tlsConfig)
	if err != nil {
		return c.Explain(err)
	}
	defer conn.Close()
	err = checkMembership(ctx, conn, peersRequest{Datacenter: datacenter})
	if errors.Is(err, errElsewhere) {
		return fmt.Errorf("%w of datacenter %q", err, datacenter)
	}
	return c.Explain(err)
}

// Explain adds the likely fix to a failure on the way to a server.
func (c Consul) Explain(err error) error {
	switch settings := c.Settings.ServerTLS; {
	case err == nil:
		return nil
	case neterr.Unverified(err):
		return neterr.WithFix(err, "check ca_file and server_name in server_tls")
	case c.Settings.Transport == config.TransportGRPC && errors.Is(err, syscall.ECONNREFUSED):
		return neterr.WithFix(err, `Consul binds gRPC to loopback by default, so set addresses.grpc_tls or addresses.grpc `+
			`on the servers; otherwise set transport = "rpc"`)
	case !hungUp(err):
		return neterr.Plain(err)
	case settings == nil:
		return neterr.WithFix(err, "if the servers require TLS, add a server_tls block to the plugin's consul block")
	case settings.CertFile == "":
		return neterr.WithFix(err, "check that the servers speak TLS; with verify_incoming, set cert_file and key_file in server_tls")
	}
	return neterr.WithFix(err, "check that the servers speak TLS and trust cert_file in server_tls")
}

func hungUp(err error) bool { return errors.Is(err, serverrpc.ErrClosed) || neterr.HungUp(err) }

// Connects checks only that something accepts connections at address. It
// serves where a server requires TLS files that the caller lacks.
func Connects(ctx context.Context, address string) error {
	conn, err := (&net.Dialer{Timeout: serverrpc.ConnectTimeout}).DialContext(ctx, "tcp", address)
	if err != nil {
		return neterr.Plain(err)
	}
	return conn.Close()
}
