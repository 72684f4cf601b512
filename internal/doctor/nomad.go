package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/control"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/discover"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/neterr"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomadapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/version"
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

func askNomad(ctx context.Context, endpoint config.Endpoint) (agent nomadAgent, err error) {
	if agent.api, err = nomadapi.New(endpoint); err != nil {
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

func (e *exam) checkNomad(ctx context.Context) Result {
	address := e.plugin.Nomad.Address
	agent, err := e.nomad()
	if nomadapi.Denied(err) {
		return e.checkNomadCommand(ctx, "the agent at "+address+" shows its version only to a token with agent:read")
	}
	if err != nil {
		// Only sibling reloads and rejoin use the API.
		found := warn("no answer from %s, which sibling reloads need: %v", address, neterr.Plain(err))
		if e.plugin.Nomad.Rejoin {
			found = fail("no answer from %s, which rejoin needs: %v", address, neterr.Plain(err))
		}
		return found.fix("start the Nomad client, or set address and the TLS files in the plugin's nomad block")
	}
	if !agent.isClientOf(e.agent) {
		return warn("the agent at %s is not the client of this configuration", address).
			fix("point address in the plugin's nomad block, or NOMAD_ADDR, at this node's client")
	}
	return e.judgeNomadVersion(agent.Config.Version.Version, "at "+address)
}

// checkNomadCommand falls back on the version of the installed binary.
func (e *exam) checkNomadCommand(ctx context.Context, why string) Result {
	release, err := e.host.NomadVersion(ctx)
	if err != nil {
		return warn("%s", why).fix("set NOMAD_TOKEN to one, or put nomad on PATH")
	}
	return e.judgeNomadVersion(release, "on PATH ("+why+")")
}

func (e *exam) judgeNomadVersion(release, where string) Result {
	var major, minor int
	if _, err := fmt.Sscanf(release, "%d.%d", &major, &minor); err != nil {
		return warn("Nomad %s reports the version %q", where, release).fix("use Nomad 1.3 or later")
	}
	switch {
	case major < 1 || major == 1 && minor < 3:
		return fail("Nomad %s %s is older than any that the plugin supports", release, where).fix("upgrade to Nomad 1.3 or later")
	case major == 1 && (minor == 4 || minor == 5) && (len(e.plugin.Rules) > 0 || e.plugin.RequireRule):
		return fail("Nomad %s does not tell a driver a task's job, so no allow rule can match", release).
			fix("upgrade to Nomad 1.6 or later, or give tasks their own tokens and remove the rules")
	}
	return ok("Nomad %s %s", release, where)
}

// checkDriver asks the running plugin and Nomad, which know what the files
// cannot tell: the client's real environment, and whether it has been restarted.
func (e *exam) checkDriver(ctx context.Context) Result {
	const restart = "restart the Nomad client, and look for " + fileName + " in its log"
	build, err := control.Ping(ctx, e.plugin.StateDir)
	switch {
	case errors.Is(err, control.ErrNotRunning) && e.host.UID != 0:
		return fail("no plugin is running in %s", e.plugin.StateDir).fix("%s; then %s", runAsClient, restart)
	case errors.Is(err, control.ErrNotRunning):
		return fail("no plugin is running in %s", e.plugin.StateDir).fix(restart)
	case errors.Is(err, fs.ErrPermission):
		return failWith(err, runAsClient)
	case err != nil:
		return failWith(err, restart)
	}
	health := "; Nomad could not be asked whether it is healthy"
	if driver, err := e.driverInfo(ctx); err == nil {
		switch {
		case driver == nil:
			return fail("the plugin runs, but Nomad's servers list no leaf driver on this node").fix("wait ten seconds; if that is not enough, %s", restart)
		case !driver.Healthy:
			return fail("Nomad places no task here: %s", driver.HealthDescription).
				fix("mend what fails below; if nothing does, compare the Nomad client's CONSUL_* variables with this shell's")
		}
		health = " and healthy"
	}
	if build != version.String() {
		return warn("the running plugin is %s, and this command is %s", build, version.String()).fix("restart the Nomad client to finish an upgrade")
	}
	return ok("version %s is running%s", build, health)
}

func (e *exam) driverInfo(ctx context.Context) (*nomad.DriverInfo, error) {
	agent, err := e.nomad()
	if err != nil {
		return nil, err
	}
	if !agent.isClientOf(e.agent) {
		return nil, errors.New("another agent")
	}
	node, _, err := agent.api.Nodes().Info(agent.Stats.Client.NodeID, new(nomad.QueryOptions).WithContext(ctx))
	if err != nil {
		return nil, err
	}
	return node.Drivers[driverName], nil
}

func (e *exam) checkNomadServers(ctx context.Context) Result {
	settings := e.plugin.Nomad
	if !settings.Rejoin {
		return skip("rejoin is off")
	}
	client := e.consulAPI()
	if client == nil {
		return skip(needsConsul)
	}
	servers, err := discover.Nomad{Consul: client, Service: settings.ServerServiceName, Region: e.agent.Region, TLS: settings.TLS}.Find(ctx)
	if err != nil {
		return failWith(err, "check the Consul agent and the plugin's token")
	}
	return judgeServers(servers, "check advertise { rpc } on Nomad's servers, and this node's route to those addresses")
}
