package data_test

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const (
	sticky = "ephemeral_disk {\nsticky = true\nmigrate = true\n}\n"
	// writePrivately and readBack use both halves of a sticky disk.
	writePrivately = "umask 077; mkdir local/db ../alloc/data/db; echo one >local/db/file; echo two >../alloc/data/db/file"
	readBack       = "for dir in local/db ../alloc/data/db; do cat $dir/file; echo more >>$dir/file; touch $dir/new; done"

	privateTemplate = "template {\ndestination = \"secrets/conf/password\"\nperms = \"0600\"\ndata = \"secret\"\n}\n"
)

// Not parallel, since it kills the plugin.
func TestPluginKilledWhileChangingOwnersLosesNothing(t *testing.T) {
	n := alone(t)
	old := job{script: writePrivately, group: sticky}.start(t, n)
	// The walk stops here, after alloc/data and before the end of local/.
	resume := testkit.MountHung(t, old.Path("local/db/hung"))
	next := old.update(t, readBack)
	next.WaitEvent(t, "Giving the task's files to its new user")
	equal(t, "the owner of a file that the walk has passed", ownerOf(t, next.Path("../alloc/data/db/file")), next.uid(t))
	markers, err := filepath.Glob(next.Path("local/.leaf-owner-*"))
	equal(t, "the number of markers", fmt.Sprint(len(markers), err), "2 <nil>")

	// Nomad would start the task again at once.
	plugin := n.client().PluginPID(t)
	n.client().Signal(t, syscall.SIGSTOP)
	testkit.Must(t, syscall.Kill(plugin, syscall.SIGKILL))
	resume()
	n.client().Signal(t, syscall.SIGCONT)
	next.waitReady(t, 1)
	equal(t, "the output", next.Stdout(), "one\ntwo\nready\n")
}

// Not parallel, since it restarts the client.
func TestFilesStayTheTasksThroughAClientRestartAndAReboot(t *testing.T) {
	n := alone(t)
	v := job{
		script: "umask 077; for dir in /data local; do whoami >>$dir/starts; done; cat secrets/conf/password",
		task:   privateTemplate, group: sticky + leafTask("side", serving, "", ""),
	}.mounting("reboot", "/data").start(t, n)
	side := version{Task: v.job.Task(t, "side"), node: n}
	side.waitReady(t, 1)

	// Nomad resets the modes in alloc/ at each start of its client.
	wantSharing := func(name string) {
		dirs := fmt.Sprintf("../alloc/%s ../alloc/data/%[1]s ../alloc/tmp/%[1]s", name)
		v.inside(t, "mkdir "+dirs)
		cluster.Until(t, "the other task to be able to write there", func() bool {
			return side.inside(t, "for dir in "+dirs+"; do touch $dir/file || echo failed; done") == ""
		})
	}
	n.client().Restart(t)
	wantSharing("restarted")
	v.Restart(t)
	v.waitReady(t, 2)

	n.client().PowerOff(t)
	n.client().Start(t)
	v.waitReady(t, 3)
	side.waitReady(t, 2)
	wantSharing("rebooted")
	equal(t, "the output", v.Stdout(), "secretready\nsecretready\nsecretready\n")

	v = v.update(t, "cat /data/starts local/starts | wc -l")
	v.waitReady(t, 1)
	equal(t, "the output of the next allocation", v.Stdout(), "6\nready\n")
}

func TestCoreEachTaskKeepsItsOwnFilesOnAStickyDisk(t *testing.T) {
	onEachNode(t, func(t *testing.T, n node) {
		// It also removes its marker.
		const sidesScript = "find local -mindepth 1 -delete; umask 077; echo run >>../alloc/data/sides; cat ../alloc/data/sides" + serving
		old := job{script: writePrivately, group: sticky + leafTask("side", sidesScript, "", "")}.start(t, n)
		old.job.Task(t, "side").WaitLog(t, "ready", 1)
		next := old.update(t, readBack)
		next.waitReady(t, 1)
		equal(t, "the output", next.Stdout(), "one\ntwo\nready\n")
		next.job.Task(t, "side").WaitLog(t, "run\nrun\nready", 1)
		next.wantDenied(t, "cat ../alloc/data/sides")
	})
}

func TestLinksOnAStickyDiskChangeNoOwnerOutside(t *testing.T) {
	onEachNode(t, func(t *testing.T, n node) {
		roots := n.WriteFile(t, n.client().Name+"/outside/roots", "text")
		testkit.Must(t, os.Chmod(roots, 0o600))
		outside := filepath.Dir(roots)
		old := job{
			script: fmt.Sprintf("for dir in local ../alloc/data; do ln -s %s $dir/file; ln -s %s $dir/dir; done", roots, outside),
			group:  sticky,
		}.start(t, n)
		// As a task could on a host that does not protect hard links.
		own := n.WriteFile(t, n.client().Name+"/outside/own", "text")
		testkit.Must(t, os.Chown(own, int(old.uid(t)), -1))
		for _, dir := range []string{"local", "../alloc/data"} {
			testkit.Must(t, os.Link(roots, old.Path(dir+"/hard-roots")))
			testkit.Must(t, os.Link(own, old.Path(dir+"/hard-own")))
		}
		next := old.update(t, "")
		next.waitReady(t, 1)
		for _, path := range []string{"local/file", "local/dir/roots", "local/hard-roots", "../alloc/data/hard-roots"} {
			next.wantHidden(t, roots, path)
		}
		equal(t, "the owners outside", fmt.Sprint(ownerOf(t, outside), ownerOf(t, roots), ownerOf(t, own)), fmt.Sprint(0, 0, old.uid(t)))
		equal(t, "the owner of the link itself", ownerOf(t, next.Path("local/file")), next.uid(t))
	})
}

func TestTokenThatATaskRenamesStaysRoots(t *testing.T) {
	v := job{}.start(t, sandboxed(t))
	// As Nomad writes it for a task with a consul block.
	testkit.Must(t, os.WriteFile(v.Path("secrets/consul_token"), []byte("token"), 0o640))
	v.inside(t, "mv secrets/consul_token secrets/mine")
	v.Restart(t)
	v.waitReady(t, 2)
	v.wantDenied(t, "cat secrets/mine")
}

func TestAnotherJobCannotWriteWhatAGroupShares(t *testing.T) {
	n := node{sandboxed(t).Cluster, 1}
	v, other := job{script: "mkdir ../alloc/dir"}.start(t, n), job{}.start(t, n)
	groups := func(v version) string { return v.inside(t, "id -G | cut -d' ' -f2") }
	equal(t, "the directory's group", v.inside(t, "stat -c %g ../alloc/dir"), groups(v))
	equal(t, "whether two jobs have one group", groups(v) == groups(other), false)
}
