package feed

import (
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/watch"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
)

const (
	// outageGracePeriod is longer than an election, or a restart of the agent.
	outageGracePeriod = time.Minute
	// serveGracePeriod is longer than the restart of a proxy.
	serveGracePeriod = 3 * time.Second
	// maxNoticeEvents leaves room among the ten events that Nomad keeps.
	maxNoticeEvents = 3
)

// trouble is what the user has been told, so that nothing is said twice.
type trouble struct {
	// problem is set while the task is failing.
	problem                    string
	notices                    []string
	outageSince, unservedSince time.Time
}

// hasLasted keeps in since when a failure began.
func hasLasted(err error, since *time.Time, period time.Duration) bool {
	if err == nil {
		*since = time.Time{}
	} else if since.IsZero() {
		*since = time.Now()
	}
	return err != nil && time.Since(*since) >= period
}

// report turns a change for the worse or the better into an event and a status.
func (f *Feed) report(result watch.Result, serveErr error) {
	t, problems := &f.trouble, result.Problems
	if hasLasted(serveErr, &t.unservedSince, serveGracePeriod) {
		problems = append(problems, serveErr.Error())
	}
	if hasLasted(result.Outage, &t.outageSince, outageGracePeriod) {
		// The cause varies in an outage, and each new text would be an event.
		if problems = append(problems, outage+result.Outage.Error()); strings.HasPrefix(t.problem, outage) && len(problems) == 1 {
			problems[0] = t.problem
		}
	}
	switch problem := strings.Join(problems, "; and "); {
	case problem == t.problem:
	case problem == "" && result.Waiting != nil && result.ConfirmedAt.IsZero():
		// Nothing has been read since, so nothing shows that it is over.
	case problem == "":
		t.problem = ""
		f.task.Record.EndFailure()
		f.task.Event("The proxy is in order again")
	default:
		f.task.Record.AddFailure(state.Proxying, errors.New("proxy: "+problem), time.Now(), t.problem == "")
		t.problem = problem
		f.task.Logger.Warn("the proxy is failing", "error", problem)
		f.task.Event("The proxy is failing: " + problem)
	}

	fresh := slices.DeleteFunc(slices.Clone(result.Notices), func(notice string) bool { return slices.Contains(t.notices, notice) })
	for _, notice := range fresh[:min(len(fresh), maxNoticeEvents)] {
		f.task.Event(notice)
	}
	t.notices = result.Notices
}

const outage = "it serves its last known rules, since it cannot "
