package consulagent

import (
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/issuertest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestStaleAgentIsNoticedUnaskedUntilItRestarts(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		upset func(*consultest.CA, consultest.Snapshot)
		ready bool
		want  string
	}{
		"restore": {(*consultest.CA).Restore, true, `service "web"`},
		"rebuild": {func(ca *consultest.CA, _ consultest.Snapshot) { ca.Rebuild() }, false, "rebuilt"},
	} {
		t.Run(name, func(t *testing.T) {
			issuertest.OnEachRelease(t, func(t *testing.T, a *consultest.Agent) {
				snapshot := a.CA.Snapshot()
				a.CA.Rotate(false)
				c := run(t, issuertest.OptionsFor(a))
				c.reports.WaitFor(t, issuertest.Healthy)
				issuertest.MustIssue(t, c, a, issuertest.Start("web"))
				issuertest.Eventually(t, "the watch", func() bool { return len(a.Requests("roots")) > 1 })

				tc.upset(a.CA, snapshot)
				health := c.reports.WaitFor(t, func(h issuertest.Health) bool { return !issuertest.Healthy(h) })
				if health.Ready != tc.ready || !strings.Contains(health.Reason+health.Impaired, tc.want) || health.Fix+health.ImpairedFix != consul.RestartAgent {
					t.Errorf("the health is %+v", health)
				}

				a.ForgetLeaves()
				c.reports.WaitFor(t, issuertest.Healthy)
				issuertest.MustIssue(t, c, a, issuertest.Start("web"))
			})
		})
	}
}

func TestStaleAgentIsNoticedAtAFailedRequest(t *testing.T) {
	issuertest.OnEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		snapshot := a.CA.Snapshot()
		a.CA.Rotate(false)
		issuertest.MustIssue(t, newAgent(issuertest.OptionsFor(a)), a, issuertest.Start("web")) // by an earlier plugin
		a.CA.Restore(snapshot)

		c := newAgent(issuertest.OptionsFor(a))
		_, err := c.Roots(t.Context())
		testkit.Must(t, err)
		_, err = c.Issue(t.Context(), issuertest.Start("web"))
		testkit.Must(t, err)
		issuertest.WantFix(t, c.checkCache(t.Context()), consul.RestartAgent)

		a.ForgetLeaves()
		a.SetFaults(consultest.Faults{OldTrustDomain: true})
		_, err = c.Issue(t.Context(), issuertest.Start("db"))
		issuertest.WantFix(t, err, consul.RestartAgent)
		issuertest.WantError(t, c.checkCache(t.Context()), "rebuilt")
	})
}

func TestRotationIsNotTakenForAStaleAgent(t *testing.T) {
	issuertest.OnEachRelease(t, func(t *testing.T, a *consultest.Agent) {
		c := newAgent(issuertest.OptionsFor(a))
		_, err := c.Roots(t.Context())
		testkit.Must(t, err)
		a.CA.Rotate(false) // which the client's roots do not show yet
		issuertest.MustIssue(t, c, a, issuertest.Start("web"))
		if err := c.checkCache(t.Context()); err != nil {
			t.Error(err)
		}
	})
}
