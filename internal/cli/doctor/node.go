package doctor

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/policy"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
)

const onlyFiles = "this node only supplies files"

func (c *checker) checkCgroups(context.Context) Result {
	switch {
	case !c.plugin.AllowCommands:
		return skip(onlyFiles)
	case c.host.UID != 0:
		return warn("a client that is not root has no cgroups, so tasks get no memory or CPU limit").
			fix("run the client as root; if it is, run this as root too")
	case c.host.Cgroups == cgroup.Off:
		return warn("no cgroups are writable at /sys/fs/cgroup, so tasks get no memory or CPU limit").
			fix("mount them there read-write; a client in a container needs the host's")
	}
	return ok("%s", c.host.Cgroups)
}

func (c *checker) checkLandlock(context.Context) Result {
	switch {
	case !c.plugin.AllowCommands:
		return skip(onlyFiles)
	case c.plugin.Sandbox == config.SandboxNone:
		return skip(`sandbox = "none", so tasks see the whole file system`)
	case c.host.LandlockABI == 0:
		return fail("this kernel has no Landlock, so every task with a command is refused").
			fix(`boot Linux 5.13 or later with landlock in its lsm= list, or set sandbox = "none"`)
	}
	unveiled := slices.Clone(c.plugin.UnveilPaths)
	for _, rule := range c.plugin.Rules {
		unveiled = append(unveiled, rule.Unveil...)
	}
	for _, unveil := range unveiled {
		if _, err := os.Stat(unveil.Path); errors.Is(err, fs.ErrNotExist) {
			return warn("unveil_paths or a rule names %s, which does not exist", unveil.Path).fix("correct the path, or create it before tasks start")
		}
	}
	return ok("ABI %d", c.host.LandlockABI)
}

func (c *checker) checkStateDir(context.Context) Result {
	dir := c.plugin.StateDir
	const elsewhere = "set state_dir to a path that the client's user can write"
	err := state.CheckDir(dir, c.host.UID)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return failWith(err, fixForFile(err, elsewhere))
	}
	if err == nil {
		if err := state.CheckRoom(dir); err != nil {
			return failWith(err, elsewhere)
		}
	}
	if err := canWrite(dir); err != nil {
		return fail("cannot write to %s: %v", dir, err).fix(elsewhere)
	}
	if err != nil {
		return ok("the plugin will create %s", dir)
	}
	if _, err := state.List(dir); err != nil {
		return warn("%v", err).fix("restart the Nomad client if it is down; otherwise nomad system gc removes the record of a task that has stopped")
	}
	return ok("%s", dir)
}

// canWrite reports why this user could not write to dir, or create it.
func canWrite(dir string) error {
	return unix.Faccessat(unix.AT_FDCWD, nearestExisting(dir)+"/", unix.W_OK|unix.X_OK, unix.AT_EACCESS)
}

func nearestExisting(path string) string {
	for path != filepath.Dir(path) {
		if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
			break
		}
		path = filepath.Dir(path)
	}
	return path
}

func (c *checker) checkUsers(context.Context) Result {
	choose := policy.RunAs
	if !c.plugin.AllowCommands {
		choose = policy.FileOwner
	}
	fallback, err := choose(c.plugin, nomad.Task{}, "")
	if err != nil {
		return failWith(err, "correct allow_users")
	}
	if os.Geteuid() != 0 {
		return ok("every task belongs to %s, the client's own user", fallback.Name)
	}
	everyone := c.plugin
	everyone.AllowUsers = slices.Clone(c.plugin.AllowUsers)
	for _, rule := range c.plugin.Rules {
		everyone.AllowUsers = append(everyone.AllowUsers, rule.Users...)
	}
	for _, name := range everyone.AllowUsers {
		user, err := choose(everyone, nomad.Task{}, name)
		forAnyJob := slices.Contains(c.plugin.AllowUsers, name)
		switch {
		case strings.HasPrefix(name, "nomad-") && strings.Count(name, "-") == 2: // a range of dynamic users
		case err != nil && forAnyJob:
			return failWith(err, "correct allow_users")
		case err != nil:
			return failWith(err, "correct the users of the allow rule")
		case user.UID == 0 && c.plugin.AllowCommands && forAnyJob:
			return warn("allow_users lets any job run a program as root").fix("remove %q, unless all who may submit jobs are trusted with this node", name)
		case user.UID == 0 && c.plugin.AllowCommands:
			return warn("an allow rule lets its jobs run a program as root").fix("remove %q, unless all who may submit those jobs are trusted with this node", name)
		case strings.Trim(name, "0123456789") == "":
			return warn("Nomad 1.8 and later refuse a task whose user is a number, such as %q", name).fix("list the account's name")
		}
	}
	summary := "jobs may name " + cmp.Or(strings.Join(c.plugin.AllowUsers, ", "), "no user")
	if byRule := everyone.AllowUsers[len(c.plugin.AllowUsers):]; len(byRule) > 0 {
		summary += "; rules grant " + strings.Join(slices.Compact(slices.Sorted(slices.Values(byRule))), ", ")
	}
	return ok("%s", summary)
}

// checkTaskDirs needs no look at the modes of a root client's directories: the
// sandbox bind-mounts past any that would block the task's user.
func (c *checker) checkTaskDirs(context.Context) Result {
	dir := c.agent.allocDir()
	if !filepath.IsAbs(dir) {
		return fail("the configuration gives no absolute data_dir").fix("set data_dir")
	}
	if err := canWrite(dir); err != nil {
		return fail("cannot reach %s: %v", dir, err).fix("%s, or correct data_dir", runAsClient)
	}
	switch {
	case c.host.UID == 0 && !c.host.CanMount:
		return fail("without CAP_SYS_ADMIN the plugin cannot bind-mount task directories, or mount a sibling's secrets/").
			fix("run the Nomad client with that capability; in a container, a privileged one")
	case c.plugin.AllowCommands && c.host.NoExec(nearestExisting(dir)):
		return warn("%s is mounted noexec, so no task can run a program from its own directory", dir).
			fix("mount it with exec, or set the client's alloc_dir to a place that is")
	}
	return ok("task directories under %s are accessible", dir)
}

func (c *checker) checkMetrics(ctx context.Context) Result {
	address := c.plugin.MetricsAddress
	if address == "" {
		return skip("metrics_address is not set")
	}
	page, err := get(ctx, "http://"+address+"/metrics", endpoint.TLS{})
	switch {
	case errors.Is(err, syscall.ECONNREFUSED):
		return warn("nothing listens at %s", address).fix("restart the Nomad client, and look for metrics_address in its log")
	case err != nil:
		return warn("%s does not serve the plugin's metrics: %v", address, neterr.Plain(err)).fix("free the port, or change metrics_address")
	case !strings.Contains(page.start, "nomad_leaf_build_info"):
		return warn("another program holds %s", address).fix("free the port, or change metrics_address")
	}
	return ok("served at http://%s/metrics", address)
}
