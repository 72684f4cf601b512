package doctor

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
)

const runAsClient = "run this as the Nomad client's user, usually root"

func (c *checker) checkPluginFile(context.Context) Result {
	dir := c.agent.pluginDir()
	if !filepath.IsAbs(dir) {
		return fail("the configuration gives no absolute plugin_dir or data_dir").fix("set data_dir; plugin_dir is then its subdirectory plugins")
	}
	name := nomad.PluginName
	if block := c.agent.block(); block != nil {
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
		return fail("%s is not executable, so Nomad skips it", path).fix("chmod 0755 %s", path)
	case c.host.NoExec(path):
		return fail("%s is on a file system mounted noexec", path).fix("put the binary elsewhere, and a link to it in %s", dir)
	case info.Mode()&0o002 != 0:
		return fail("any user can rewrite %s, which the client runs with its own rights", path).fix("chmod 0755 %s", path)
	}
	entries, _ := os.ReadDir(dir) // it holds the plugin, so it exists
	for _, entry := range entries {
		if _, err := os.Stat(filepath.Join(dir, entry.Name())); err != nil {
			return fail("Nomad will not start while plugin_dir holds a broken link: %v", err).fix("remove or correct that link")
		}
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
				fix("name both %q; only jobs say %q", nomad.PluginName, nomad.DriverName)
		}
	}
	return fail("%s does not exist", path).fix("copy or link the binary there, or set plugin_dir to where it is")
}
