package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/discover"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad/nomadapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
)

// nomadAgent is what an agent says of itself.
type nomadAgent struct {
	Config struct {
		DataDir string
		Version struct{ Version string }
	}
	Stats struct {
		Client struct {
			NodeID string `json:"node_id"`
		}
	}
	api *nomad.Client
}

func askNomad(ctx context.Context, ep endpoint.Endpoint) (agent nomadAgent, err error) {
	if agent.api, err = nomadapi.New(ep); err != nil {
		return agent, err
	}
	_, err = agent.api.Raw().Query("/v1/agent/self", &agent, new(nomad.QueryOptions).WithContext(ctx))
	return agent, err
}

// isClientOf tells this node's agent from a server or another node's, which is
// where NOMAD_ADDR often points.
func (a nomadAgent) isClientOf(configured agentConfig) bool {
	return a.Stats.Client.NodeID != "" && filepath.Clean(a.Config.DataDir) == filepath.Clean(configured.DataDir)
}

func (c *checker) checkNomad(ctx context.Context) Result {
	address := c.plugin.Nomad.Address
	agent, err := c.nomad()
	if nomadapi.Denied(err) {
		return c.checkNomadCommand(ctx, "the agent at "+address+" shows its version only to a token with agent:read")
	}
	if err == nil && !agent.isClientOf(c.agent) {
		err = errors.New("the agent there is not the client of this configuration")
	}
	if err != nil {
		return c.adviseOnNomad(err)
	}
	return c.checkNomadVersion(agent.Config.Version.Version, "at "+address)
}

// adviseOnNomad only warns without rejoin, since then only sibling reloads use the API.
func (c *checker) adviseOnNomad(err error) Result {
	outcome, user := warn, "sibling reloads need"
	if c.plugin.Nomad.Rejoin {
		outcome, user = fail, "rejoin needs"
	}
	own := c.agent.ownAPI()
	found := outcome("the plugin cannot use Nomad's API at %s, which %s: ", c.plugin.Nomad.Address, user)
	if errors.Is(err, errNotProbed) {
		found.Detail += "that is only the default, and this client listens at " + own.Address
		return withBlock(Result(found), "nomad", settingsOf(own)...)
	}
	problem, fix := errfix.Split(neterr.Plain(err))
	found.Detail += problem
	if errors.As(err, new(*fs.PathError)) {
		return found.fix("%s", fixForFile(err, "correct token_file or the TLS files in the plugin's nomad block"))
	}
	result := found.fix("%s", cmp.Or(fix, "start the Nomad client, or correct the plugin's nomad block or NOMAD_ADDR"))
	if lacksAnyOf(c.plugin.Nomad.Endpoint, own) {
		return withBlock(result, "nomad", settingsOf(own)...)
	}
	return result
}

// checkNomadCommand falls back on the version of the installed binary.
func (c *checker) checkNomadCommand(ctx context.Context, why string) Result {
	release, err := c.host.NomadVersion(ctx)
	if err != nil {
		return warn("%s", why).fix("set NOMAD_TOKEN to one, or put nomad on PATH")
	}
	return c.checkNomadVersion(release, "on PATH ("+why+")")
}

func (c *checker) checkNomadVersion(release, where string) Result {
	var major, minor int
	if _, err := fmt.Sscanf(release, "%d.%d", &major, &minor); err != nil {
		return warn("Nomad %s reports the version %q", where, release).fix("use Nomad 1.3 or later")
	}
	switch {
	case major < 1 || major == 1 && minor < 3:
		return fail("Nomad %s %s is older than any that the plugin supports", release, where).fix("upgrade to Nomad 1.3 or later")
	case major == 1 && (minor == 4 || minor == 5) && (len(c.plugin.Rules) > 0 || c.plugin.RequireRule):
		return fail("Nomad %s does not tell a driver a task's job, so no allow rule can match", release).
			fix("upgrade to Nomad 1.6 or later, or give tasks their own tokens and remove the rules")
	}
	return ok("Nomad %s %s", release, where)
}

func (c *checker) checkNomadServers(ctx context.Context) Result {
	settings := c.plugin.Nomad
	if !settings.Rejoin {
		return skip("rejoin is off")
	}
	client := c.consulAPI()
	if client == nil {
		return skip(needsConsul)
	}
	if c.lacksPluginToken() {
		return skip(needsPluginToken)
	}
	servers, err := discover.Nomad{Consul: client.Client, Service: settings.ServerServiceName, Region: c.agent.Region, TLS: settings.TLS}.Find(ctx)
	if err != nil {
		result := failWith(err, "check the Consul agent and the plugin's token")
		if own := c.agent.consul.ServerServiceName; own != "" && own != settings.ServerServiceName {
			return withBlock(result, "nomad", setting{"server_service_name", own})
		}
		return result
	}
	return checkServerProbes(servers, "check advertise { rpc } on Nomad's servers, and this node's route to those addresses")
}
