// Package docker_test delivers a certificate to a real container. It uses the
// host's Docker engine, or starts one of its own inside the test guest.
package docker_test

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/vm"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestContainerIsDeliveredToAndSignalled(t *testing.T) {
	testkit.NeedRoot(t, "delivery mounts a tmpfs")
	if vm.Inside() {
		startEngine(t)
	}
	image := importNginx(t)
	c := cluster.Start(t, cluster.Config{Client: cluster.NomadConfig{
		Plugin:  "issuer = \"servers\"\nrotation_window = \"1s\"",
		Drivers: []string{"docker"},
		// Nomad would remove the containers of any other Nomad on this engine.
		HCL: `plugin "docker" {
			config {
				gc {
					image = false
					dangling_containers { enabled = false }
				}
			}
		}`,
	}})
	mesh.PutVariable(t, c, "docker-sibling", "token", mesh.Token)
	job := c.RunFile(t, "../../example/docker-sibling.nomad.hcl", "image="+image)
	caller, stranger := mesh.NewPeer(t, c, "caller"), mesh.NewPeer(t, c, "stranger")
	nginx := job.Task(t, "nginx")
	nginx.WaitRunning(t)
	container := "nginx-" + nginx.AllocID
	t.Cleanup(func() { _ = exec.Command("docker", "rm", "--force", container).Run() }) // gone already, unless the test failed

	// The key as the container's own process sees it.
	pid := docker(t, nil, "inspect", "--format", "{{.State.Pid}}", container)
	for path, mode := range map[string]os.FileMode{"": os.ModeDir | 0o555, "/root/secrets/tls/key.pem": 0o600} {
		info, err := os.Stat("/proc/" + pid + path)
		if err != nil {
			t.Fatal(err)
		}
		if stat := info.Sys().(*syscall.Stat_t); stat.Uid != 999 || stat.Gid != 999 || info.Mode() != mode {
			t.Errorf("/proc/PID%s has owner %d:%d and mode %v, want 999:999 and %v", path, stat.Uid, stat.Gid, info.Mode(), mode)
		}
	}

	server := mesh.Nginx{Task: nginx, Service: "site", Greeting: "200 hello from docker", Caller: caller, Stranger: stranger}
	server.Check(t, func() { c.RotateCA(t) })
	nginx.WaitEvent(t, "Signaling")
	if signals := nginx.Events(t, "Signaling"); len(signals) != 1 {
		t.Errorf("the container was signalled %d times for one rotation", len(signals))
	}

	alloc := nginx.Alloc(t)
	job.Stop(t)
	cluster.Eventually(t, "the allocation's mounts to go", func() error {
		collectErr := c.Nomad.Allocations().GC(alloc, nil)
		mounts, err := os.ReadFile("/proc/self/mounts")
		if bytes.Contains(mounts, []byte(alloc.ID)) {
			return fmt.Errorf("some remain (collection: %w)", collectErr)
		}
		return err
	})
}

// startEngine runs only in the guest, whose end takes whatever the engine started.
func startEngine(t *testing.T) {
	t.Helper()
	var log bytes.Buffer
	engine := exec.Command("dockerd", "--data-root", "/run/docker-data", "--storage-driver", "vfs",
		"--bridge", "none", "--iptables=false", "--ip6tables=false", "--ip-forward=false")
	engine.Stderr, engine.WaitDelay = &log, time.Second
	if err := engine.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_, _ = engine.Process.Kill(), engine.Wait() // Wait reports the kill
		if t.Failed() {
			t.Logf("dockerd's log:\n%s", &log)
		}
	})
	cluster.Eventually(t, "the Docker engine", func() error { return exec.Command("docker", "info").Run() })
}

// importNginx makes an image of the host's nginx, so that nothing is pulled.
func importNginx(t *testing.T) string {
	t.Helper()
	// Directories are listed too, or older engines close them to all but root.
	var paths []string
	for _, file := range mesh.NginxFiles(t) {
		for path := file; path != "/"; path = filepath.Dir(path) {
			paths = append(paths, path)
		}
	}
	slices.Sort(paths)
	archive, err := exec.Command("tar", append([]string{"--create", "--dereference", "--no-recursion"}, slices.Compact(paths)...)...).Output()
	if err != nil {
		t.Fatalf("pack nginx: %v", err)
	}
	image := fmt.Sprintf("nomad-driver-leaf-test:%d", os.Getpid())
	docker(t, archive, "import", "-", image)
	t.Cleanup(func() { docker(t, nil, "rmi", "--force", image) })
	return image
}

func docker(t *testing.T, input []byte, args ...string) string {
	t.Helper()
	cmd := exec.Command("docker", args...)
	cmd.Stdin = bytes.NewReader(input)
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("docker %s: %v: %s", strings.Join(args, " "), err, out)
	}
	return strings.TrimSpace(string(out))
}
