// Package install tests what a release ships. Run it with make test-install,
// which builds the release first. Everything is installed under scratch roots.
package install

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const (
	name     = "nomad-driver-leaf"
	module   = "github.com/nomad-driver-leaf/" + name
	checkout = "../.."
	// usualPluginDir is where Nomad's own packages have a client look.
	usualPluginDir = "opt/nomad/data/plugins"
	// sourceVersion is given to the builds from source.
	sourceVersion = "0.99.1"
)

func TestMain(m *testing.M) { cluster.Main(m) }

// An installation is what one way of installing left under a root.
type installation struct{ pluginDir, command, version string }

func TestEachWayOfInstallingRunsTheExample(t *testing.T) {
	ways := map[string]func(t *testing.T, root string) installation{
		"zip": fromZip, "deb": fromDeb, "rpm": fromRPM, "make-install": fromClone, "go-install": fromModule,
	}
	installed := map[string]installation{}
	for way, install := range ways {
		installed[way] = install(t, t.TempDir())
	}

	c := cluster.Start(t, cluster.Config{NoNomad: true})
	server := c.AddNomad(t, cluster.NomadConfig{Server: true})
	program := c.Build(t, "example/mtls")
	server.WaitReady(t)
	for way, at := range installed {
		stateDir := filepath.Join(c.Dir, way+"-state")
		client := c.AddNomad(t, cluster.NomadConfig{NoPlugin: true, HCL: fmt.Sprintf(`plugin_dir = %q
			plugin %q {
			  config {
			    issuer       = "servers"
			    state_dir    = %q
			    unveil_paths = ["rx:@BIN@"]
			    allow_users  = ["%d"]
			  }
			}`, at.pluginDir, name, stateDir, os.Geteuid())})

		t.Run(way, func(t *testing.T) {
			t.Parallel()
			client.WaitReady(t)
			spec := c.Parse(t, readFile(t, checkout+"/example/mtls.nomad.hcl"), "program="+program)
			spec.ID = &way
			spec.Constrain(nomad.NewConstraint("${node.unique.name}", "=", client.Name))
			c.Submit(t, spec).Task(t, "client").WaitLog(t, "reply: ", 1)

			if got := client.Node(t).Attributes["driver.leaf.version"]; got != at.version {
				t.Errorf("the node reports version %q, want %q", got, at.version)
			}
			wantIn(t, run(t, client.Env, at.command, "version"), name+" "+at.version+" ")
			wantIn(t, run(t, client.Env, at.command, "status", "-state-dir", stateDir), "caller")
			wantIn(t, run(t, client.Env, at.command, "doctor", "-config", client.ConfigDir), "Nothing failed.")

			// Another release's command stands for an upgrade that awaits its restart.
			if other := installed["go-install"]; other.version != at.version {
				wantIn(t, run(t, client.Env, other.command, "status", "-state-dir", stateDir), "to finish an upgrade")
				wantIn(t, run(t, client.Env, other.command, "doctor", "-config", client.ConfigDir), "to finish an upgrade")
			}
		})
	}
}

func fromZip(t *testing.T, root string) installation {
	archive, version := released(t, runtime.GOARCH, "zip")
	run(t, nil, "unzip", archive, "-d", root)
	return installation{root, filepath.Join(root, name), version}
}

func fromDeb(t *testing.T, root string) installation {
	archive, version := released(t, runtime.GOARCH, "deb")
	dpkg(t, root, "--install", archive)
	return packaged(t, root, "/usr", version)
}

// dpkg confines itself, and the package's scripts, to root.
func dpkg(t *testing.T, root, action, subject string) {
	t.Helper()
	database := filepath.Join(root, "var/lib/dpkg")
	run(t, nil, "mkdir", "-p", database+"/info", database+"/updates")
	run(t, nil, "touch", database+"/status")
	run(t, nil, "dpkg", "--root", root, "--log", root+"/dpkg.log", "--force-not-root,bad-path,script-chrootless", action, subject)
}

func TestRemovingTheDebLeavesNomadsDataInPlace(t *testing.T) {
	archive, _ := released(t, runtime.GOARCH, "deb")
	root, disk := t.TempDir(), t.TempDir()
	testkit.Must(t, os.MkdirAll(root+"/opt/nomad", 0o755))
	testkit.Must(t, os.Symlink(disk, root+"/opt/nomad/data"))
	link := filepath.Join(root, usualPluginDir, name)

	dpkg(t, root, "--install", archive)
	dpkg(t, root, "--install", archive) // as an upgrade
	_, err := os.Lstat(link)
	testkit.Must(t, err)

	dpkg(t, root, "--remove", name)
	if _, err := os.Lstat(link); err == nil {
		t.Error("the plugin's link is left")
	}
	if target, err := os.Readlink(root + "/opt/nomad/data"); target != disk {
		t.Errorf("the operator's link to the data disk is gone: %v", err)
	}
}

func fromRPM(t *testing.T, root string) installation {
	testkit.NeedRoot(t, "rpm --root changes its root directory")
	archive, version := released(t, runtime.GOARCH, "rpm")
	run(t, nil, "rpm", "--root", root, "--dbpath", "/var/lib/rpm", "--install", archive)
	return packaged(t, root, "/usr", version)
}

func fromClone(t *testing.T, root string) installation {
	source, err := filepath.Abs(checkout)
	testkit.Must(t, err)
	clone := t.TempDir()
	run(t, nil, "git", "clone", "--quiet", "file://"+source, clone)
	// Nomad's data directory is private, and must stay so.
	data := filepath.Dir(filepath.Join(root, usualPluginDir))
	testkit.Must(t, os.MkdirAll(data, 0o700))
	run(t, []string{"MAKEFLAGS="}, "make", "-C", clone, "install", "DESTDIR="+root, "PREFIX=/usr/local", "VERSION="+sourceVersion)
	wantIn(t, run(t, nil, "stat", "-c", "mode %a", data), "mode 700")

	other := t.TempDir()
	run(t, []string{"MAKEFLAGS="}, "make", "-C", clone, "install", "uninstall", "DESTDIR="+other)
	if left := run(t, nil, "find", other, "!", "-type", "d"); left != "" {
		t.Errorf("make uninstall left:\n%s", left)
	}
	testkit.Must(t, os.RemoveAll(clone))
	return packaged(t, root, "/usr/local", sourceVersion)
}

// fromModule publishes the last commit to a module proxy made of files. The
// dependencies come from the local module cache.
func fromModule(t *testing.T, root string) installation {
	const tag = "v" + sourceVersion
	proxy := t.TempDir()
	versions := filepath.Join(proxy, module, "@v")
	testkit.Must(t, os.MkdirAll(versions, 0o755))
	testkit.Must(t, os.WriteFile(versions+"/list", []byte(tag+"\n"), 0o644))
	testkit.Must(t, os.WriteFile(versions+"/"+tag+".info", []byte(`{"Version": "`+tag+`"}`), 0o644))
	testkit.Must(t, os.WriteFile(versions+"/"+tag+".mod", []byte(run(t, nil, "git", "-C", checkout, "show", "HEAD:go.mod")), 0o644))
	run(t, nil, "git", "-C", checkout, "archive", "--prefix", module+"@"+tag+"/", "--output", versions+"/"+tag+".zip", "HEAD")

	run(t, nil, "go", "mod", "download")
	cache := strings.TrimSpace(run(t, nil, "go", "env", "GOMODCACHE"))
	run(t, []string{
		"GOPROXY=file://" + proxy + ",file://" + cache + "/cache/download", "GOSUMDB=off", "GOPRIVATE=", "GOTOOLCHAIN=local",
		"GOMODCACHE=" + t.TempDir(), "GOFLAGS=-modcacherw -trimpath", "GOBIN=" + root, "CGO_ENABLED=0",
	}, "go", "install", module+"/cmd/"+name+"@latest")
	return installation{root, filepath.Join(root, name), sourceVersion}
}

// packaged checks the layout that packages and make install share, and points
// the plugin's link into the scratch root.
func packaged(t *testing.T, root, prefix, version string) installation {
	t.Helper()
	wantIn(t, readFile(t, filepath.Join(root, prefix, "share", name, "leaf.hcl")), `plugin "`+name+`"`)
	link := filepath.Join(root, usualPluginDir, name)
	target, err := os.Readlink(link)
	if err != nil || target != prefix+"/bin/"+name {
		t.Fatalf("the link in the plugin directory leads to %q, %v", target, err)
	}
	testkit.Must(t, os.Remove(link))
	testkit.Must(t, os.Symlink(root+target, link))
	return installation{filepath.Dir(link), root + target, version}
}

func run(t *testing.T, env []string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
	cmd.Env = append(os.Environ(), env...)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%q: %v\n%s", args, err, out)
	}
	return string(out)
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	testkit.Must(t, err)
	return string(text)
}

func wantIn(t *testing.T, text, want string) {
	t.Helper()
	if !strings.Contains(text, want) {
		t.Errorf("no %q in:\n%s", want, text)
	}
}
