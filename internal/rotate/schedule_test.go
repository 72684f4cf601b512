package rotate

import (
	"cmp"
	"flag"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func between(t *rapid.T, name string, least, most time.Duration) time.Duration {
	return time.Duration(rapid.Int64Range(int64(least), int64(most)).Draw(t, name))
}

// TestScheduleUnderAnyEvents applies random events, and checks the promises that
// must hold after each one.
func TestScheduleUnderAnyEvents(t *testing.T) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "500", "rapid.nofailfile": "true"} {
		testkit.Must(t, flag.Set(name, value))
	}
	rapid.Check(t, func(t *rapid.T) {
		var s schedule
		now, window := time.Unix(1e9, 0), between(t, "window", 0, time.Hour)
		for range rapid.IntRange(1, 30).Draw(t, "events") {
			now = now.Add(between(t, "pause", 0, 2*window+time.Second))
			e := event(rapid.IntRange(int(keyChanged), int(woken)).Draw(t, "event"))
			f := facts{
				now: now, window: window, random: rapid.Float64Range(0, 0.999).Draw(t, "random"), failures: rapid.IntRange(0, 100).Draw(t, "failures"),
				timeLeft: between(t, "time left", -day, 3*day), retryAfter: between(t, "retry after", 0, day),
			}
			next := s.next(e, f)
			if problem := cmp.Or(checkStep(s, next, e, f), checkDue(next, now, between(t, "renewal", -day, day), between(t, "margin", 0, day))); problem != "" {
				t.Fatalf("%s: event %d with %+v took %+v to %+v", problem, e, f, s, next)
			}
			s = next
		}
	})
}

func checkStep(before, after schedule, e event, f facts) (problem string) {
	pending, hold := !before.reissueAt.IsZero(), after.notBefore.Sub(f.now)
	switch {
	case after != before.next(e, f):
		return "the same inputs gave two results"
	case after.reissueAt.After(f.now.Add(2 * f.window)):
		return "a reissue is more than two windows away"
	case pending && e != renewed && e != keyIsCurrent && after.reissueAt.IsZero():
		return "a reissue was forgotten"
	case pending && e != rootUnknownToPeers && after.reissueAt.After(before.reissueAt):
		return "a reissue was postponed"
	case e == keyChanged && (after.reissueAt.IsZero() || after.reissueAt.After(f.now.Add(f.window))):
		return "a new key is not followed within the window"
	case e == rootUnknownToPeers && after.reissueAt.Before(f.now.Add(f.window)):
		return "peers get less than a window to load a root"
	case e == attemptFailed && (hold < minRetry/2 || hold > maxRetry):
		return "the backoff is out of bounds"
	case e == attemptFailed && f.timeLeft > 0 && hold > max(f.timeLeft/10, minRetry):
		return "the backoff takes more than a tenth of the time left"
	case e == renewed && hold < minRenewalGap:
		return "renewals can follow each other without a gap"
	case e == nothingNewer && after.reissueAt.After(f.now) && after.notBefore.After(after.reissueAt):
		return "waiting for the issuer delays a reissue"
	case e == woken && (hold > f.window || after.notBefore.After(before.notBefore)):
		return "waking does not bring the next attempt within the window"
	}
	return ""
}

func checkDue(s schedule, now time.Time, untilRenewal, margin time.Duration) (problem string) {
	switch due := s.untilDue(now, untilRenewal, margin); {
	case due > untilRenewal+margin/4:
		return "renewal uses more than a quarter of the margin before expiry"
	case !s.reissueAt.IsZero() && due > s.reissueAt.Sub(now):
		return "a reissue is missed"
	case s.reissueAt.IsZero() && due < untilRenewal:
		return "renewal is early without a reason"
	}
	return ""
}
