package daytwo_test

import (
	"fmt"
	"regexp"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const checkTimeout = 5 * time.Second

func checked(address string) string {
	return fmt.Sprintf(`change_mode = "signal";reload_check {;address = %q;timeout = %q;}`, address, cluster.Scale(checkTimeout))
}

func (w *world) reloadCheck(t *testing.T) {
	t.Parallel()
	const onHost, deaf = `"-listen", "${NOMAD_ADDR_a}"`, `, "-ignore", "1000"`
	for name, c := range map[string]struct{ program, group string }{
		"deaf":         {"t", ports + leaf(program+"args = ["+onHost+deaf+"];"+checked("${NOMAD_ADDR_a}"), "")},
		"deaf-sibling": {"app", ports + sibling("app", onHost+deaf) + leaf(deliver("app", checked("${NOMAD_ADDR_a}")), supplier)},
		"deaf-bridge":  {"t", "network { mode = \"bridge\" }\n" + leaf(program+`args = ["-listen", "127.0.0.1:8443"`+deaf+"];"+checked("8443"), "")},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			running := w.Run(t, job(name, c.group))
			w.deafProgramIsFoundOut(t, running.Task(t, "t"), running.Task(t, c.program))
		})
	}
	t.Run("a lost signal is sent again", func(t *testing.T) {
		t.Parallel()
		task := w.Run(t, job("drowsy", ports+leaf(program+"args = ["+onHost+`, "-ignore", "1"];`+checked("${NOMAD_ADDR_a}"), ""))).Task(t, "t")
		w.waitCheck(t, task, "ok", "ok")
		w.renew(t, w.Client, 1, "-job", "drowsy")
		task.WaitEvent(t, "serves its current certificate again")
		w.waitCheck(t, task, "ok", "ok")
		if signals := len(times(t, task, "signalled")); signals != 2 {
			t.Errorf("the program had %d signals, want 2", signals)
		}
	})
	t.Run("a wrong address", func(t *testing.T) {
		t.Parallel()
		task := w.Run(t, job("mute", ports+leaf(program+checked("${NOMAD_ADDR_b}"), ""))).Task(t, "t")
		task.WaitEvent(t, "check reload_check.address")
		if w.waitCheck(t, task, "failing", "unanswered"); len(times(t, task, "signalled")) > 0 {
			t.Error("a program that does not answer was signalled")
		}
	})
}

func (w *world) waitCheck(t *testing.T, task *cluster.Task, state, result string) (served string) {
	t.Helper()
	return w.waitStatus(t, task, "the reload_check to be "+result, func(s status) bool {
		return s.State == state && len(s.ReloadChecks) == 1 && s.ReloadChecks[0].Result == result
	}).ReloadChecks[0].Serial
}

func (w *world) deafProgramIsFoundOut(t *testing.T, task, server *cluster.Task) {
	wantMetric := func(value string) {
		t.Helper()
		page, err := mesh.Get(w.metrics+"/metrics", nil, "")
		testkit.Must(t, err)
		if !regexp.MustCompile(`(?m)^nomad_leaf_reload_check_failing\{.*` + task.AllocID + `.*\} ` + value + `$`).MatchString(page.Text) {
			t.Errorf("the metric of %s is not %s:\n%s", task.AllocID, value, page.Text)
		}
	}
	first := w.waitCheck(t, task, "ok", "ok")
	wantMetric("0")

	w.renew(t, w.Client, 1, task.AllocID)
	event := task.WaitEvent(t, "fails its reload_check: it serves serial "+first)
	server.WaitLog(t, "signalled", 2)
	// The deadline runs from the signal, and is checked by one more handshake.
	if took := time.Unix(0, event.Time).Sub(times(t, server, "signalled")[0]); took > cluster.Scale(checkTimeout+2*time.Second) {
		t.Errorf("it was found out after %s", took)
	}
	if served := w.waitCheck(t, task, "failing", "behind"); served != first || len(times(t, server, "started")) != 1 {
		t.Errorf("it serves %s, want %s from its first process:\n%s", served, first, server.Stdout())
	}
	wantMetric("1")

	server.Restart(t)
	if served, want := w.waitCheck(t, task, "ok", "ok"), identity.Serial(server.Certificate(t).Leaf); served != want {
		t.Errorf("it serves %s, want %s", served, want)
	}
	wantMetric("0")
}
