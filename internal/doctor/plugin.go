package doctor

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
)

const (
	driverName = "leaf"
	fileName   = "nomad-driver-leaf"

	runAsClient = "run this as the Nomad client's user, usually root"
)

// block returns our plugin block, or nil. It is named for the binary, which
// people rename.
func (a agentConfig) block() *pluginBlock {
	var similar *pluginBlock
	for _, block := range a.Plugins {
		if block.Name == fileName {
			return block
		}
		if similar == nil && looksOurs(block.Name) {
			similar = block
		}
	}
	return similar
}

func looksOurs(name string) bool { return strings.Contains(strings.ToLower(name), driverName) }

// decodePluginBlock returns nil if the block is invalid. Without a block, the
// other checks go by the defaults.
func decodePluginBlock(agent agentConfig, getenv func(string) string) (*config.Plugin, Result) {
	block := agent.block()
	var raw map[string]any
	if block != nil {
		raw = block.Config
	}
	variables := map[string]bool{}
	plugin, err := config.DecodePlugin(raw, func(name string) string {
		value := getenv(name)
		if value != "" {
			variables[name] = true
		}
		return value
	})
	switch {
	case err != nil && block != nil:
		result := failWith(err, "correct it, since Nomad will not start otherwise")
		result.Detail = block.file + ": " + result.Detail
		return nil, result
	case err != nil:
		return nil, failWith(err, "correct or unset that variable")
	case block == nil:
		return &plugin, fail("there is none, and from 1.10 Nomad loads no plugin without one").fix("add plugin %q { config {} }", fileName)
	case block.replaces != "":
		return &plugin, warn("the config in %s replaces all of that in %s", block.file, block.replaces).fix("merge the two blocks into one")
	}
	result := ok("%q in %s, issuer %s", block.Name, block.file, plugin.Issuer)
	if len(variables) > 0 {
		result.Detail += "; assuming that the Nomad client has this shell's " + strings.Join(slices.Sorted(maps.Keys(variables)), ", ")
	}
	return &plugin, result
}

func (e *exam) checkPluginFile(context.Context) Result {
	dir := e.agent.pluginDir()
	if !filepath.IsAbs(dir) {
		return fail("the configuration gives no absolute plugin_dir or data_dir").fix("set data_dir; plugin_dir is then its subdirectory plugins")
	}
	name := fileName
	if block := e.agent.block(); block != nil {
		name = block.Name
	}
	path := filepath.Join(dir, name)
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return missingPluginFile(dir, name)
	case err != nil:
		return failWith(err, fixForFile(err, "make plugin_dir a directory that holds the binary"))
	case !info.Mode().IsRegular():
		return fail("%s is not a file", path).fix("put the binary itself, or a link to it, in %s", dir)
	case info.Mode()&0o111 == 0:
		return fail("%s is not executable, so Nomad passes over it", path).fix("chmod 0755 %s", path)
	case e.host.NoExec(path):
		return fail("%s is on a file system mounted noexec", path).fix("put the binary elsewhere, and a link to it in %s", dir)
	case info.Mode()&0o002 != 0:
		return fail("any user can rewrite %s, which the client runs with its own rights", path).fix("chmod 0755 %s", path)
	}
	return ok("%s", path)
}

func missingPluginFile(dir, name string) Result {
	path := filepath.Join(dir, name)
	if target, err := os.Readlink(path); err == nil {
		return fail("%s is a link to %s, which does not exist", path, target).fix("install the binary there, or correct the link")
	}
	entries, _ := os.ReadDir(dir) // a missing directory holds no misnamed file
	for _, entry := range entries {
		if info, err := os.Stat(filepath.Join(dir, entry.Name())); err == nil && looksOurs(entry.Name()) && info.Mode().IsRegular() && info.Mode()&0o111 != 0 {
			return fail("the block is named %q but the file %q, and Nomad matches them by name", name, entry.Name()).
				fix("name both %q; only jobs say %q", fileName, driverName)
		}
	}
	return fail("%s does not exist", path).fix("copy or link the binary there, or set plugin_dir to where it is")
}
