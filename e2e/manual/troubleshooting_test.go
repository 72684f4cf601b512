package manual

import (
	"fmt"
	"os"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestProgramThatCannotStartIsExplained(t *testing.T) {
	testkit.NeedRoot(t, "Nomad mounts secrets/ only as root")
	c := share(t)
	program := func(path string) job { return job{config: fmt.Sprintf("command = %q\nchange_mode = \"noop\"", path)} }
	written := func(name, content string, mode os.FileMode) job {
		path := c.WriteFile(t, name, content)
		testkit.Must(t, os.Chmod(path, mode))
		return program(path)
	}
	rendered := func(path string) job {
		j := program(path)
		j.task = fmt.Sprintf("template {\ndestination = %q\nperms = \"755\"\ndata = \"#!/bin/sh\\n\"\n}", path)
		return j
	}
	wantOutcomes(t, defaultNode(c), map[string]outcome{
		"outside the sandbox": {written("elsewhere/program", "#!/bin/sh\n", 0o755), "unveil_paths"},
		"root's alone":        {written("bin/private", "#!/bin/sh\n", 0o700), "execute permission for that user"},
		"with CRLF":           {written("bin/crlf", "#!/bin/sh\r\n", 0o755), "has Windows line endings"},
		"with no interpreter": {written("bin/orphan", "#!/usr/bin/leaf-no-such-shell\n", 0o755), "needs an interpreter or loader that is missing"},
		"in secrets/":         {rendered("secrets/program"), "is on a file system mounted noexec"},
		"moved to local/":     {rendered("local/program"), ""},
	})
}

func testMistakesWithConsul(t *testing.T, s secured) {
	plainToHTTPS := launchNode(t, s.Cluster, cluster.NomadConfig{Plugin: fmt.Sprintf("consul { address = %q }", s.httpsAddress)})
	noAgent := launchNode(t, s.Cluster, cluster.NomadConfig{Plugin: fmt.Sprintf(`consul { address = "127.0.0.1:%d" }`, cluster.FreePort(t))})
	noServerTLS := launchNode(t, s.Cluster, cluster.NomadConfig{
		Plugin: fmt.Sprintf("issuer = \"servers\"\nconsul { token = %q }", s.ServiceToken(t, "web").SecretID),
	})
	plainToHTTPS.waitHealth(t, false, "this port serves HTTPS")
	noAgent.waitHealth(t, false, "start the Consul agent, or correct address")
	noServerTLS.waitHealth(t, false, "the servers use TLS, and a token will not be sent")
}

func TestStatusOnANodeWithoutThePlugin(t *testing.T) {
	c := share(t)
	out, err := c.Client.Command(t, c.PluginBinary(t), "status", "-state-dir", c.Dir+"/unused").CombinedOutput()
	equal(t, "whether status failed", err != nil, true)
	testkit.Must(t, missing(string(out), "does not exist, so no plugin has used it"))
}
