// Package doctor checks whether a node can run leaf tasks, starting from its
// Nomad client's configuration. It changes nothing, on the node or in Consul,
// and asks through the same code as the plugin wherever it can.
package doctor

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/node"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// timeout is longer than Consul's 7 s wait for a leader, to get that error.
	timeout = 12 * time.Second
	// grace lets a check whose request timed out report that with its own error.
	grace = time.Second
)

// Outcome is a check's result.
type Outcome string

// The outcomes. Warn is for what works now, or for some jobs only.
const (
	OK   Outcome = "ok"
	Skip Outcome = "skip"
	Warn Outcome = "warn"
	Fail Outcome = "FAIL"
)

// Result is what one check found. A Warn or a Fail has a Fix.
type Result struct {
	Check   string
	Outcome Outcome
	Detail  string
	Fix     string
	// Block holds the lines of HCL, if any, that Fix says to paste.
	Block []string
}

func ok(format string, args ...any) Result {
	return Result{Outcome: OK, Detail: fmt.Sprintf(format, args...)}
}

func skip(why string) Result { return Result{Outcome: Skip, Detail: why} }

// finding is a Warn or a Fail that has yet to get its fix.
type finding Result

func warn(format string, args ...any) finding {
	return finding{Outcome: Warn, Detail: fmt.Sprintf(format, args...)}
}

func fail(format string, args ...any) finding {
	return finding{Outcome: Fail, Detail: fmt.Sprintf(format, args...)}
}

func (f finding) fix(format string, args ...any) Result {
	f.Fix = fmt.Sprintf(format, args...)
	return Result(f)
}

// failWith uses fallback for an error that carries no fix.
func failWith(err error, fallback string) Result {
	problem, fix := errfix.Split(err)
	return Result{Outcome: Fail, Detail: problem, Fix: cmp.Or(fix, fallback)}
}

// A checker holds what the checks share. Its functions ask once, however many
// checks call them.
type checker struct {
	host    Host
	agent   agentConfig
	plugin  config.Plugin
	running runningPlugin

	issuer    issuer.Issuer
	consulAPI func() *consulapi.Agent
	roots     func() (*identity.Roots, error)
	nomad     func() (nomadAgent, error)
}

type check struct {
	name string
	run  func(*checker, context.Context) Result
}

// checks are those that follow the reading of the configuration.
func checks() []check {
	return []check{
		{"plugin file", (*checker).checkPluginFile},
		{"nomad", (*checker).checkNomad},
		{"driver", (*checker).checkDriver},
		{"settings", (*checker).checkSettings},
		{"consul", (*checker).checkConsul},
		{"connect ca", (*checker).checkCA},
		{"token", (*checker).checkToken},
		{"environment", (*checker).checkEnvironment},
		{"secret files", (*checker).checkSecretFiles},
		{"consul servers", (*checker).checkConsulServers},
		{"nomad servers", (*checker).checkNomadServers},
		{"clock", (*checker).checkClock},
		{"cgroups", (*checker).checkCgroups},
		{"landlock", (*checker).checkLandlock},
		{"state_dir", (*checker).checkStateDir},
		{"users", (*checker).checkUsers},
		{"task dirs", (*checker).checkTaskDirs},
		{"metrics", (*checker).checkMetrics},
	}
}

// Run checks the client that paths configure, each a file or a directory as for
// nomad agent -config. It returns within 15 seconds of reading them.
func Run(ctx context.Context, paths []string, host Host) []Result {
	agent, configResult := readAgentConfig(paths)
	if agent == nil {
		configResult.Check = "config"
		return []Result{configResult}
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()

	c := &checker{host: host, agent: *agent}
	plugin, blockResult := decodePluginBlock(*agent, host.Getenv, nil)
	if plugin != nil {
		// The running plugin knows the client's variables, which the shell may lack.
		if c.running = askPlugin(ctx, plugin.StateDir); c.running.environment() != nil {
			plugin, blockResult = decodePluginBlock(*agent, host.Getenv, c.running.environment())
		}
	}
	files := []check{
		{"config", func(_ *checker, ctx context.Context) Result {
			if configResult.Outcome != OK {
				return configResult
			}
			return checkAgentKeys(ctx, *agent, paths, host, configResult)
		}},
		{"plugin block", func(*checker, context.Context) Result { return blockResult }},
	}
	if plugin == nil {
		return c.runAll(ctx, files) // every other check depends on it
	}
	c.plugin = *plugin
	c.prepareClients(ctx)
	return c.runAll(ctx, slices.Concat(files, checks()))
}

func (c *checker) prepareClients(ctx context.Context) {
	c.issuer = node.NewIssuer(issuer.Options{Plugin: c.plugin})
	c.consulAPI = sync.OnceValue(func() *consulapi.Agent { return reachConsul(ctx, c.plugin.Consul.Endpoint) })
	c.roots = sync.OnceValues(func() (*identity.Roots, error) { return c.issuer.ConfirmRoots(ctx) })
	c.nomad = sync.OnceValues(func() (nomadAgent, error) { return askNomad(ctx, c.plugin.Nomad.Endpoint) })
	if c.consulIsElsewhere() {
		c.consulAPI = func() *consulapi.Agent { return nil }
		c.roots = func() (*identity.Roots, error) { return nil, errNotProbed }
	}
	if c.nomadIsElsewhere() {
		c.nomad = func() (nomadAgent, error) { return nomadAgent{}, errNotProbed }
	}
}

// runAll runs the checks side by side. One that is still running when ctx ends, as on
// a hung file system, is abandoned.
func (c *checker) runAll(ctx context.Context, all []check) []Result {
	withGrace, giveUp := context.WithCancel(context.WithoutCancel(ctx))
	defer giveUp()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(grace, giveUp) })()
	late := fail("no answer in time").fix("look for a hung agent or file system, then run this again")
	results := make([]Result, len(all))
	var wg sync.WaitGroup
	for i, each := range all {
		wg.Go(func() {
			results[i] = wait.ResultOr(withGrace, late, func() Result { return each.run(c, ctx) })
			results[i].Check = each.name
		})
	}
	wg.Wait()
	return results
}
