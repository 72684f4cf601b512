package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/syserr"
)

// accessPlan is what a task gets beyond the system's directories, and what it is kept from.
type accessPlan struct {
	allocDir string
	// mountPoints may be other paths to the task's directories.
	mountPoints []string
	task        taskfs.PathFD
	shared      taskfs.PathFD
	logs        taskfs.PathFD
	// taskPaths are the paths that the task's directory has on the host.
	taskPaths []string
	unveiled  []rule
	hidden    []string
	// privateTmp is whether the task gets a /tmp of its own.
	privateTmp bool
	masks      masks
}

// planAccess opens what the task will be given. Of its own directories these are
// only the two that it cannot rename, so no link that it left adds anything.
func planAccess(c Config, fds *taskfs.PathFDs) (*accessPlan, error) {
	p := &accessPlan{allocDir: filepath.Clean(c.AllocDir), mountPoints: c.MountPoints}
	c.step("open the allocation's directory %s", p.allocDir)
	allocDir, err := fds.Open(p.allocDir, unix.O_DIRECTORY)
	if err != nil {
		return nil, err
	}
	if p.task, err = fds.OpenBeneath(allocDir, c.Task); err != nil {
		return nil, err
	}
	if p.shared, err = fds.OpenBeneath(allocDir, "alloc"); err != nil {
		return nil, err
	}
	if p.logs, err = fds.OpenBeneath(p.shared, "logs"); err != nil {
		return nil, err
	}
	if !c.Landlock {
		return p, nil
	}
	p.privateTmp = true
	for _, u := range c.Unveil {
		c.step("open the unveiled path %s", u.Path)
		target, err := p.openUnveiled(filepath.Clean(u.Path), c.Unveil, fds)
		switch {
		case errors.Is(err, errOwn), errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ENOTDIR):
			// unveil_paths serves many tasks and nodes, and not all have every path.
			continue
		case errors.Is(err, taskfs.ErrLink), isBadPath(err), errors.Is(err, unix.EINVAL):
			return nil, errfix.JobErrorf("unveil %s: %w", u.Path, err)
		case err != nil:
			return nil, fmt.Errorf("unveil %s: %w", u.Path, err)
		}
		// The view may mask the link or its target, so keep both names.
		if resolved, err := os.Readlink(target.ProcPath()); err == nil && resolved != target.Path {
			p.unveiled = append(p.unveiled, rule{taskfs.PathFD{Path: resolved, FD: target.FD, Stat: target.Stat}, accessFor(u)})
		}
		p.unveiled = append(p.unveiled, rule{target, accessFor(u)})
		p.privateTmp = p.privateTmp && target.Path != "/tmp"
	}
	c.step("find the paths to hide from the task")
	p.hidden, err = hiddenPaths(c)
	return p, err
}

var errOwn = errors.New("the task has this path already")

// openUnveiled follows links as the operator would expect, except beneath a
// directory where the task could have made them.
func (p *accessPlan) openUnveiled(path string, all []Unveil, fds *taskfs.PathFDs) (taskfs.PathFD, error) {
	outermost := path
	for _, u := range all {
		if u.Create && u.Holds(outermost) {
			outermost = filepath.Clean(u.Path)
		}
	}
	for dir := path; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if p.task.IsAt(dir) || p.shared.IsAt(dir) {
			return taskfs.PathFD{}, errOwn
		}
	}
	base, err := fds.Open(outermost, 0)
	if err != nil || outermost == path {
		return base, err
	}
	relative, _ := within(outermost, path)
	return fds.OpenBeneath(base, relative)
}

// hiddenPaths lists what exists of the agents' configuration, which is often
// readable by everyone although it holds tokens.
func hiddenPaths(c Config) ([]string, error) {
	paths := append([]string{"/etc/systemd"}, c.Hide...)
	for _, dir := range []string{"/etc", "/etc/default", "/etc/sysconfig", "/usr/local/etc"} {
		names, err := readNames(dir)
		if syserr.IsShortage(err) {
			return nil, fmt.Errorf("find the paths to hide from the task: %w", err)
		}
		for _, name := range names {
			if strings.HasPrefix(name, "nomad") || strings.HasPrefix(name, "consul") || strings.HasPrefix(name, "vault") {
				paths = append(paths, filepath.Join(dir, name))
			}
		}
	}
	if c.User.UID == 0 {
		// File modes keep these from everyone else.
		paths = append(paths, "/etc/shadow", "/etc/shadow-", "/etc/gshadow", "/etc/gshadow-",
			"/etc/ssh", "/etc/ssl/private", "/etc/pki/tls/private")
	}
	var hidden []string
	for _, path := range paths {
		switch resolved, err := filepath.EvalSymlinks(path); {
		case syserr.IsShortage(err):
			return nil, fmt.Errorf("find the paths to hide from the task: %w", err)
		case err == nil && filepath.IsAbs(resolved):
			hidden = append(hidden, resolved)
		}
	}
	return hidden, nil
}

// entryNames lists a directory, or nothing if it cannot be read.
func entryNames(dir string) []string {
	names, _ := readNames(dir)
	return names
}

// readNames leaves less garbage than os.ReadDir, and a shim does not collect its own.
func readNames(dir string) ([]string, error) {
	f, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return f.Readdirnames(0)
}

// systemPaths is what every task may use, where it exists.
func systemPaths() map[string]access {
	paths := map[string]access{
		"/etc": accessRead, "/proc": accessRead, "/sys": accessRead,
		"/dev/random": accessRead, "/dev/urandom": accessRead,
		"/dev/null": accessDevice, "/dev/zero": accessDevice, "/dev/full": accessDevice, "/dev/tty": accessDevice,
		"/dev/shm": accessAll,
	}
	for _, dir := range []string{"/bin", "/sbin", "/lib", "/lib32", "/lib64", "/usr", "/nix/store"} {
		paths[dir] = accessRead | accessExecute
	}
	// Resolvers keep the file under /run, and replace it by rename.
	if target, err := filepath.EvalSymlinks(resolvConf); err == nil && target != resolvConf {
		if strings.HasPrefix(filepath.Dir(target), "/run/") {
			target = filepath.Dir(target)
		}
		paths[target] = accessRead
	}
	return paths
}

// rules turns the plan into Landlock's terms. With mounts, the view has done
// the subtracting that Landlock cannot.
func (p *accessPlan) rules(mounts bool, logs []*os.File, fds *taskfs.PathFDs) []rule {
	var rules []rule
	paths := systemPaths()
	hidden := p.hidden
	if mounts {
		hidden = nil
		// The rule for alloc/ sits on its parent in our view. On alloc/ itself it
		// would also open the mounts that Nomad makes of it for other tasks, where
		// logs/ is writable.
		paths[p.allocDir] = accessAll
		paths["/dev/ptmx"], paths["/dev/pts"] = accessDevice, accessDevice
		if p.privateTmp {
			paths["/tmp"] = accessAll
		}
	} else {
		hidden = append(slices.Clone(hidden), filepath.Dir(p.allocDir))
		rules = append(rules, rule{p.shared, accessAll &^ accessLinks})
		for _, name := range entryNames(p.shared.Path) {
			if dir, err := fds.OpenBeneath(p.shared, name); err == nil && dir.IsDir() && name != "logs" {
				rules = append(rules, rule{dir, accessAll})
			}
		}
	}
	rules = append(rules, rule{p.task, accessAll})
	for path, allowed := range paths {
		if target, err := fds.Open(path, 0); err == nil {
			rules = append(rules, except(rule{target, allowed}, hidden, fds)...)
		}
	}
	for _, r := range p.unveiled {
		rules = append(rules, except(r, hidden, fds)...)
	}
	for _, log := range logs {
		pipe := taskfs.PathFD{FD: int(log.Fd())}
		if unix.Fstat(pipe.FD, &pipe.Stat) == nil && pipe.Stat.Mode&unix.S_IFMT == unix.S_IFIFO {
			rules = append(rules, rule{pipe, accessWrite})
		}
	}
	return rules
}

// except splits a rule into rules for what lies beside the hidden paths within it.
func except(r rule, hidden []string, fds *taskfs.PathFDs) []rule {
	holdsHidden := func(path string) bool {
		relative, ok := within(r.Path, path)
		return ok && relative != "."
	}
	if !slices.ContainsFunc(hidden, holdsHidden) {
		return []rule{r}
	}
	rules := []rule{{r.PathFD, r.access & accessList}}
	for _, name := range entryNames(r.Path) {
		if entry, err := fds.OpenBeneath(r.PathFD, name); err == nil && !slices.Contains(hidden, entry.Path) {
			rules = append(rules, except(rule{entry, r.access}, hidden, fds)...)
		}
	}
	return rules
}
