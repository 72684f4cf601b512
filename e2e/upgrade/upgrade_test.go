// Package upgrade takes running tasks from the first release to this build and
// back, on real agents with ACLs on.
package upgrade

import (
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestMain(m *testing.M) { cluster.Main(m) }

// Every program keeps a journal of its starts and reloads, which after each step
// must be exactly what that step calls for.
func TestUpgradeFromTheReleaseAndRollBack(t *testing.T) {
	testkit.NeedRoot(t, "delivery to a sibling mounts a tmpfs")
	release := cluster.FirstRelease(t)
	f := startFleet(t, release)
	current, began := f.PluginBinary(t), time.Now()
	step := func(text string) { t.Logf("%3.0f s: %s", time.Since(began).Seconds(), text) }

	step("Start tasks under the release.")
	f.startJobs(t, "old")
	f.wantCommandsToWork(t, current)
	f.breakScripts(t)
	f.renew(t, release, flakyScript)

	step("Upgrade, with a reload still owed.")
	f.switchTo(t, current)
	f.wantCommandsToWork(t, release)
	f.restartIdlePrograms(t)

	step("Start tasks under this build, and rotate.")
	f.startJobs(t, "new")
	f.breakScripts(t)
	f.rotate(t)

	step("Roll back, with reloads still owed.")
	f.switchTo(t, release)
	f.restartIdlePrograms(t)

	step("Rotate under the release.")
	f.rotate(t)
	f.wantCommandsToWork(t, current)

	step("Stop the jobs.")
	f.stopJobs(t)
}
