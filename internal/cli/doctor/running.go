package doctor

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"strings"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/control"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/version"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// inspectTimeout leaves the other checks time to learn that Consul has no leader.
	inspectTimeout = 4 * time.Second

	restartClient = "restart the Nomad client, and look for " + nomad.PluginName + " in its log"
)

// runningPlugin is what the plugin says of itself, or why it could not be asked.
type runningPlugin struct {
	control.Plugin
	err error
}

// askPlugin gives up in time even if stateDir is on a hung file system.
func askPlugin(ctx context.Context, stateDir string) runningPlugin {
	ctx, cancel := context.WithTimeout(ctx, inspectTimeout)
	defer cancel()
	return wait.ResultOr(ctx, runningPlugin{err: errors.New("the plugin did not answer in time")}, func() runningPlugin {
		plugin, err := control.Inspect(ctx, stateDir)
		return runningPlugin{plugin, err}
	})
}

// environment returns the Nomad client's, or nil if it is not known.
func (r runningPlugin) environment() *config.Environment {
	if r.Report == nil {
		return nil
	}
	return &r.Report.Settings.Environment
}

// checkDriver asks the plugin itself for its health, since ACLs may close
// Nomad's API. Where that is open, Nomad must agree.
func (c *checker) checkDriver(ctx context.Context) Result {
	switch err := c.running.err; {
	case errors.Is(err, control.ErrNotRunning) && c.host.UID != 0:
		return fail("no plugin is running in %s", c.plugin.StateDir).fix("%s; then %s", runAsClient, restartClient)
	case errors.Is(err, control.ErrNotRunning):
		return fail("no plugin is running in %s", c.plugin.StateDir).fix(restartClient)
	case errors.Is(err, fs.ErrPermission):
		return failWith(err, runAsClient)
	case err != nil:
		return failWith(err, restartClient)
	}
	const seeBelow = "see what else fails here, and look for " + nomad.PluginName + " in the Nomad client's log"
	failFor := func(what, reason, fix string) Result {
		return fail("%s: %s", what, strings.TrimSuffix(reason, "; "+fix)).fix("%s", cmp.Or(fix, seeBelow))
	}
	report := c.running.Report
	switch {
	case report == nil:
	case !report.Health.Ready:
		return failFor("the plugin is not healthy", report.Health.Reason, report.Health.Fix)
	case report.Health.Impaired != "":
		return failFor("some tasks cannot start or renew", report.Health.Impaired, report.Health.ImpairedFix)
	}
	driver, err := c.driverInfo(ctx)
	switch {
	case err == nil && driver == nil:
		return fail("the plugin runs, but Nomad's servers list no leaf driver on this node").fix("wait ten seconds; if that is not enough, %s", restartClient)
	case err == nil && !driver.Healthy:
		return fail("Nomad places no task here: %s", driver.HealthDescription).fix(seeBelow)
	case c.running.Build != version.String():
		return warn("the running plugin is %s, and this command is %s", c.running.Build, version.String()).fix("restart the Nomad client to finish an upgrade")
	case err != nil && report == nil:
		return warn("the plugin is too old to tell its health, and Nomad could not be asked").fix("restart the Nomad client to finish an upgrade")
	}
	return ok("version %s is running and healthy", c.running.Build)
}

func (c *checker) driverInfo(ctx context.Context) (*api.DriverInfo, error) {
	agent, err := c.nomad()
	if err != nil {
		return nil, err
	}
	if !agent.isClientOf(c.agent) {
		return nil, errors.New("another agent")
	}
	node, _, err := agent.api.Nodes().Info(agent.Stats.Client.NodeID, new(api.QueryOptions).WithContext(ctx))
	if err != nil {
		return nil, err
	}
	return node.Drivers[nomad.DriverName], nil
}

// checkSettings reads the files with the plugin's variables alone, so that any
// difference is one in the files.
func (c *checker) checkSettings(context.Context) Result {
	switch {
	case c.running.err != nil:
		return skip("needs the running plugin")
	case c.running.Report == nil:
		return warn("the running plugin is too old to report its settings").fix("restart the Nomad client to finish an upgrade")
	}
	inForce := c.running.Report.Settings
	configured, err := c.agent.block().decode(func(name string) string { return inForce.Environment.Values[name] })
	if err != nil {
		return failWith(err, correctFile)
	}
	if keys := configured.Summary().Differences(inForce); len(keys) > 0 {
		return fail("the running plugin has other values than the files for %s", strings.Join(keys, ", ")).
			fix("restart the Nomad client, which leaves tasks running; a reload (SIGHUP) or a kill does not apply a plugin's settings")
	}
	return ok("the running plugin has the settings that are in the files")
}
