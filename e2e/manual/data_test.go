package manual

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func testDataPagesVolume(t *testing.T, s secured) {
	testkit.NeedRoot(t, "to mount a volume")
	const page = "docs/data.md"
	volume := filepath.Join(s.Dir, uniqueName("volume"))
	testkit.Must(t, os.Mkdir(volume, 0o755))
	n := addNode(t, s.Cluster, cluster.NomadConfig{
		Plugin: replace(t, s.pagesPluginBlock(t, s.ServiceToken(t, "db").SecretID), `"shop"`, `"stored"`),
		HCL:    replace(t, codeBlock(t, page, "host_volume"), "/srv/volumes/postgresql", volume),
	})
	program := writeProgram(t, s.Cluster, "db", `umask 077; echo start >>"$2/log"; cat "$2/log"; exec sleep 1000`)
	group := replace(t, codeBlock(t, page, "volume_mount"), "/usr/local/bin/db", program)
	job := n.run(t, "job \"stored\" {\nnamespace = \"prod\"\n"+group+"}")
	first := job.Task(t, "db")
	wantOutput(t, first, "start\n")
	s.NomadCLI(t, "alloc", "stop", "-namespace", "prod", "-detach", first.AllocID)
	wantOutput(t, job.Replacement(t, first), "start\nstart\n")
}
