package health

import (
	"cmp"
	"errors"
	"fmt"
	"testing"
	"time"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

// A brokenNode is one way to break a node, and to repair it.
type brokenNode struct {
	setup

	// prepare, if set, runs before any task does.
	prepare       func(*node)
	fault, repair func(*node)

	// can is what tasks can still do. The test tries each, and derives from it what
	// the fingerprint, the exit statuses and the gauges must be.
	can ability
	// clientExits is for a fault that keeps Nomad itself from running.
	clientExits bool
	// guardOff is for a fault that leaves require_rule written but not in force.
	guardOff bool

	// reason matches what an unhealthy driver and status say.
	reason string
	// doctor matches its output, and metrics theirs.
	doctor, metrics []string

	// noticed and recovered bound the fingerprint's two changes; a minute if zero.
	noticed, recovered time.Duration
}

func TestWhatIsSaidOfABrokenNodeIsTrue(t *testing.T) {
	t.Parallel()
	for name, broken := range brokenNodes() {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, broken.setup)
			if broken.prepare != nil {
				broken.prepare(n)
			}
			_, tasks := n.run(n.parse(nomad.JobTypeService, sleeper("running")))
			running, pending := tasks[0], n.prepareTrial()
			cluster.Eventually(t, "all to say that the node works", n.saidToWork)

			broken.fault(n)
			if broken.clientExits {
				broken.wantSaidToBeDown(n)
			} else {
				broken.wantTruthTold(n, pending, running)
			}

			broken.repair(n)
			n.await(broken.recovered, "Nomad to see the repair", func() error { return n.fingerprint(true) })
			cluster.Eventually(t, "all to say that the node works again", n.saidToWork)
			want := ability{startsWeb: true, startsOther: !broken.requireRule && !broken.guardOff, renews: true}
			if can := n.prepareTrial().try(running); can != want {
				t.Errorf("after the repair, tasks can do %+v, want %+v", can, want)
			}
			if state := running.WaitRunning(t); state.Restarts > 0 {
				t.Errorf("the task that ran throughout is %s after %d restarts", state.State, state.Restarts)
			}
		})
	}
}

func (n *node) await(limit time.Duration, what string, check func() error) {
	n.t.Helper()
	began := time.Now()
	cluster.Within(n.t, cmp.Or(limit, time.Minute), what, check)
	n.t.Logf("waited %s for %s", time.Since(began).Round(100*time.Millisecond), what)
}

func (n *node) saidToWork() error {
	if err := cmp.Or(n.fingerprint(true), n.scrape(`^nomad_leaf_ready 1$`, `^nomad_leaf_impaired 0$`)); err != nil {
		return err
	}
	if err := n.says("status", 0, `\AAlloc `, ` running +web +ok `); err != nil {
		return err
	}
	return n.says("doctor", 0, `^ok    driver `, `^ok    settings `, `^(ok|skip) +secret files `)
}

func (b brokenNode) wantTruthTold(n *node, pending trial, running *cluster.Task) {
	t := n.t
	t.Helper()
	if b.can == (ability{}) {
		// Before the trial, since the driver must notice without a task's help.
		n.await(b.noticed, "Nomad to see the fault", func() error { return n.fingerprint(false, b.reason) })
	}
	can := pending.try(running)
	if can != b.can {
		t.Fatalf("tasks can do %+v, want %+v", can, b.can)
	}

	// A node that can serve any job stays healthy, but the commands fail for any job that it cannot.
	healthy, whole := can.startsWeb || can.startsOther, can.startsWeb && can.renews
	var reason []string
	if !healthy {
		reason = []string{b.reason}
	}
	n.await(0, "all to agree with that", func() error {
		return errors.Join(
			n.fingerprint(healthy, reason...),
			n.scrape(fmt.Sprintf(`^nomad_leaf_ready %d$`, oneIf(healthy)), fmt.Sprintf(`^nomad_leaf_impaired %d$`, oneIf(healthy && !whole))),
			n.scrape(b.metrics...),
			n.says("status", oneIf(!whole), b.reason),
			n.says("doctor", oneIf(!whole || b.guardOff), b.doctor...))
	})
}

func (b brokenNode) wantSaidToBeDown(n *node) {
	n.t.Helper()
	n.await(0, "the client to exit, and all to say so", func() error {
		if n.Running() || n.scrape() == nil {
			return errors.New("the client or the plugin is running")
		}
		return errors.Join(n.says("status", 0, `^Warning: the plugin is not running`), n.says("doctor", 1, b.doctor...))
	})
}

func oneIf(condition bool) int {
	if condition {
		return 1
	}
	return 0
}
