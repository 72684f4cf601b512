package doctor

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// block returns our plugin block, or nil. It is named for the binary, which
// people rename.
func (a agentConfig) block() *pluginBlock {
	var similar *pluginBlock
	for _, block := range a.Plugins {
		if block.Name == nomad.PluginName {
			return block
		}
		if similar == nil && looksOurs(block.Name) {
			similar = block
		}
	}
	return similar
}

func looksOurs(name string) bool { return strings.Contains(strings.ToLower(name), nomad.DriverName) }

// decode returns the settings that a plugin with these variables would have. A
// nil block gives the defaults.
func (b *pluginBlock) decode(getenv func(string) string) (config.Plugin, error) {
	if b == nil {
		return config.DecodePlugin(nil, getenv)
	}
	raw, err := reparse(b.Config, config.PluginSchema(), "")
	if err != nil {
		return config.Plugin{}, fmt.Errorf("%s: plugin config: %w", b.file, err)
	}
	plugin, err := config.DecodePlugin(raw, getenv)
	if err != nil {
		return config.Plugin{}, fmt.Errorf("%s: %w", b.file, err)
	}
	return plugin, nil
}

// decodePluginBlock returns nil if Nomad would refuse the block or ignore a part
// of it. Without a block, the other checks go by the defaults. client is the
// running plugin's environment, or nil.
func decodePluginBlock(agent agentConfig, shell func(string) string, client *config.Environment) (*config.Plugin, Result) {
	block := agent.block()
	if block != nil {
		if err := agent.findIgnored(block.Name); err != nil {
			return nil, failWith(err, correctFile)
		}
		if len(block.Args) > 0 {
			return nil, fail("the block has args, which the plugin does not take, so Nomad will not start").fix("remove args; settings go in config { }")
		}
	}
	borrowed := map[string]bool{}
	plugin, err := block.decode(func(name string) string {
		if client != nil && !takenFromShell(name, *client) {
			return client.Values[name]
		}
		value := shell(name)
		if value != "" {
			borrowed[name] = true
		}
		return value
	})
	switch {
	case err != nil && block != nil:
		return nil, failWith(err, "correct it, since Nomad will not start otherwise")
	case err != nil:
		return nil, failWith(err, "correct or unset that variable")
	case block == nil:
		return &plugin, fail("no plugin block found; Nomad 1.10 and later require one").fix("add plugin %q { config {} }", nomad.PluginName)
	case block.replaces != "":
		return &plugin, warn("the config in %s replaces all of that in %s", block.file, block.replaces).fix("merge the two blocks into one")
	}
	result := ok("%q in %s, issuer %s", block.Name, block.file, plugin.Issuer)
	names := strings.Join(slices.Sorted(maps.Keys(borrowed)), ", ")
	switch {
	case names != "" && client == nil:
		result.Detail += "; assuming that the Nomad client has this shell's " + names
	case names != "":
		result.Detail += "; with the running plugin's variables, and this shell's " + names
	}
	return &plugin, result
}

// takenFromShell reports whether a variable comes from the shell even when the
// plugin runs. The plugin does not show its tokens, and an operator may try one.
func takenFromShell(name string, client config.Environment) bool {
	if name == "CONSUL_HTTP_TOKEN_FILE" {
		return client.Values[name] == ""
	}
	return slices.Contains(config.TokenVariables(), name)
}

// ReadPlugin returns the settings that a client with these files gives the plugin.
func ReadPlugin(paths []string) (config.Plugin, error) {
	agent, result := readAgentConfig(paths)
	var plugin *config.Plugin
	if agent != nil {
		plugin, result = decodePluginBlock(*agent, func(string) string { return "" }, nil)
	}
	if result.Outcome == Fail {
		return config.Plugin{}, errfix.With(errors.New(result.Detail), result.Fix)
	}
	return *plugin, nil
}
