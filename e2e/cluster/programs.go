package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"sync"
	"syscall"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const (
	module     = "github.com/nomad-driver-leaf/nomad-driver-leaf"
	pluginName = "nomad-driver-leaf"
)

// NomadBinary returns the path in NOMAD_BIN, else the nomad on PATH.
func NomadBinary(t TB) string {
	t.Helper()
	return agentBinary(t, "nomad", "NOMAD_BIN")
}

// ConsulBinary returns the path in CONSUL_BIN, else the consul on PATH.
func ConsulBinary(t TB) string {
	t.Helper()
	return agentBinary(t, "consul", "CONSUL_BIN")
}

// NomadRelease returns the path of one particular Nomad, for a test that needs
// it whatever NOMAD_BIN says. The makefile installs it under LEAF_E2E_TOOLS.
func NomadRelease(t TB, version string) string {
	t.Helper()
	tools := cmp.Or(os.Getenv("LEAF_E2E_TOOLS"), "../../.tools") // tests run in their package's directory
	found, err := filepath.Abs(filepath.Join(tools, "nomad-"+version, "bin", "nomad"))
	testkit.Must(t, err)
	if _, err := os.Stat(found); err != nil {
		t.Fatalf("find Nomad %s (make .tools/nomad-%[1]s/bin/nomad installs it): %v", version, err)
	}
	return found
}

func agentBinary(t TB, name, variable string) string {
	t.Helper()
	found, err := exec.LookPath(cmp.Or(os.Getenv(variable), name))
	if err != nil {
		t.Fatalf("find %s (set %s, or run the tests through make, which installs it): %v", name, variable, err)
	}
	found, err = filepath.Abs(found)
	testkit.Must(t, err)
	return found
}

// Version is an agent's release.
type Version struct{ Major, Minor, Patch int }

// AtLeast reports whether v is major.minor or later.
func (v Version) AtLeast(major, minor int) bool {
	return v.Major > major || v.Major == major && v.Minor >= minor
}

func (v Version) String() string { return fmt.Sprintf("%d.%d.%d", v.Major, v.Minor, v.Patch) }

var versions sync.Map // by path, since asking takes seconds under emulation

// VersionOf asks a nomad or consul binary for its release.
func VersionOf(t TB, binary string) Version {
	t.Helper()
	cached, _ := versions.Load(binary)
	v, ok := cached.(Version)
	if ok {
		return v
	}
	cmd := exec.Command(binary, "version")
	cmd.Env = environ(nil)
	out, err := cmd.Output()
	if err == nil {
		_, err = fmt.Sscanf(string(out), "%s v%d.%d.%d", new(string), &v.Major, &v.Minor, &v.Patch)
	}
	if err != nil {
		t.Fatalf("%s version: %v\n%s", binary, err, out)
	}
	versions.Store(binary, v)
	return v
}

// Install copies a program into BinDir, and returns its path there.
func (c *Cluster) Install(t TB, program string) string {
	t.Helper()
	target := filepath.Join(c.BinDir, filepath.Base(program))
	testkit.Must(t, copyProgram(program, target))
	return target
}

var buildMu sync.Mutex

// Build compiles a main package of this module, such as "example/mtls", into
// BinDir unless it is there already, and returns its path.
func (c *Cluster) Build(t TB, pkg string) string {
	t.Helper()
	return build(t, pkg, filepath.Join(c.BinDir, path.Base(pkg)), "")
}

// BuildVersion compiles the plugin under another version number, and returns its path.
func (c *Cluster) BuildVersion(t TB, version string) string {
	t.Helper()
	return build(t, "cmd/"+pluginName, filepath.Join(c.BinDir, pluginName+"-"+version), "-X "+module+"/internal/util/version.version="+version)
}

func build(t TB, pkg, target, linkFlags string) string {
	t.Helper()
	buildMu.Lock()
	defer buildMu.Unlock()
	if _, err := os.Stat(target); err == nil {
		return target
	}
	cmd := exec.Command("go", "build", "-trimpath", "-ldflags=-s -w "+linkFlags, "-o", target, path.Join(module, pkg))
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("build %s: %v\n%s", pkg, err, out)
	}
	testkit.Must(t, os.Chmod(target, 0o755))
	return target
}

// PluginBinary returns the path in LEAF_PLUGIN_BIN, else that of a fresh build.
func (c *Cluster) PluginBinary(t TB) string {
	t.Helper()
	if prebuilt := os.Getenv("LEAF_PLUGIN_BIN"); prebuilt != "" {
		return prebuilt
	}
	return c.Build(t, "cmd/"+pluginName)
}

func copyProgram(from, to string) error {
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer source.Close()
	// A child forked meanwhile would hold the copy open for writing, and running
	// it would then fail with "text file busy".
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	return replaceFile(to, source, 0o755)
}

// replaceFile renames a new file into place, so that the old one may be in use.
func replaceFile(name string, content io.Reader, mode fs.FileMode) error {
	file, err := os.CreateTemp(filepath.Dir(name), ".new")
	if err != nil {
		return err
	}
	_, err = io.Copy(file, content)
	if err = errors.Join(err, file.Chmod(mode), file.Close()); err != nil {
		return err
	}
	return os.Rename(file.Name(), name)
}

// makeDir makes a directory that tasks can search, whatever the umask.
func makeDir(t TB, dir string) {
	t.Helper()
	testkit.Must(t, os.MkdirAll(dir, 0o755))
	testkit.Must(t, os.Chmod(dir, 0o755))
}

func quoteList(items []string) string { return "[" + printable.Quoted(items) + "]" }
