package examples_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// These restart and drain clients, so they do not share the other recipes' cluster.
func TestDatabasesKeepTheirData(t *testing.T) {
	testkit.NeedRoot(t, "for dynamic users and mounts")
	page, err := os.ReadFile("../../docs/recipes.md")
	testkit.Must(t, err)
	c := cluster.Start(t, cluster.Config{Client: cluster.NomadConfig{Plugin: pluginSettings(t, page), HCL: postgresqlVolume(t)}})
	s := stage{Cluster: c, caller: mesh.NewPeer(t, c, "caller")}
	t.Run("postgresql", func(t *testing.T) { testPostgreSQLOnAVolume(t, s) })
	t.Run("redis", func(t *testing.T) {
		testRedisOnAStickyDisk(t, s, cluster.NomadConfig{Plugin: pluginSettings(t, page)})
	})
}

// changed returns a recipe with a change that makes Nomad replace its allocation.
func (s stage) changed(t *testing.T, name string) string {
	return strings.Replace(s.source(t, name), `driver = "leaf"`, "driver = \"leaf\"\nmeta { version = 2 }", 1)
}

func testPostgreSQLOnAVolume(t *testing.T, s stage) {
	binDir := postgresqlBinDir(t)
	mesh.PutVariable(t, s.Cluster, "postgresql", "password", password)
	job := s.run(t, "postgresql", "bin_dir="+binDir)
	server := job.Task(t, "server")
	query := func(query, want string) {
		t.Helper()
		mesh.WaitFor(t, want, func() (mesh.Reply, error) {
			return mesh.Reply{Text: psql(binDir, server.Addr(t, "db"), s.caller, password, query)}, nil
		})
	}
	query("create table rows (n int); insert into rows select generate_series(1, 100)", "INSERT 0 100")

	s.Run(t, s.changed(t, "postgresql"), "bin_dir="+binDir)
	server = job.Replacement(t, server)
	query("insert into rows values (1000)", "INSERT 0 1")

	s.Client.Restart(t)
	query("select sum(n) from rows", "6050\n")
	server.Restart(t)
	query("select sum(n) from rows", "6050\n")

	s.Client.PowerOff(t)
	s.Client.Start(t)
	query("select sum(n) from rows", "6050\n")
}

func testRedisOnAStickyDisk(t *testing.T, s stage, another cluster.NomadConfig) {
	mesh.PutVariable(t, s.Cluster, "redis", "password", password)
	job := s.run(t, "redis")
	task := job.Task(t, "redis")
	count := func(want int) {
		t.Helper()
		ask := func(command string) mesh.Call {
			return func() (mesh.Reply, error) {
				return askRedis(task.Addr(t, "db"), s.caller.TLS(t, "cache"), password, command)
			}
		}
		mesh.WaitFor(t, "+PONG", ask("PING"))
		if reply, err := ask("INCR visits")(); err != nil || reply.Text != fmt.Sprintf(":%d\r\n", want) {
			t.Fatalf("Redis answered %q (%v), want %d", reply.Text, err, want)
		}
	}
	count(1)

	s.Run(t, s.changed(t, "redis"))
	task = job.Replacement(t, task)
	count(2)

	second := s.AddNomad(t, another)
	second.WaitReady(t)
	_, err := s.Nomad.Nodes().ToggleEligibility(s.Client.Node(t).ID, false, nil)
	testkit.Must(t, err)
	_, err = s.Nomad.Allocations().Stop(&nomad.Allocation{ID: task.AllocID}, nil)
	testkit.Must(t, err)
	if task = job.Replacement(t, task); task.Client != second {
		t.Fatalf("the task is on %s, want it moved", task.Client.Name)
	}
	count(3)
}
