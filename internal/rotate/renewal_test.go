package rotate

import (
	"context"
	"errors"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
)

func TestMintedLeafIsRenewedAtAboutHalfItsLife(t *testing.T) {
	inWorld(t, options{}, func(t *testing.T, w *world) {
		first := w.disk()
		w.pass(32 * time.Hour)
		if got := w.count(); got != (counts{}) {
			t.Fatalf("an idle task caused %+v, want nothing", got)
		}
		w.pass(8 * time.Hour)
		if sameLeaf(w.disk(), first) || w.count().issues != 1 {
			t.Fatalf("after 40 of 72 hours: %s on disk and %+v, want a new leaf from one request", w.disk(), w.count())
		}
		w.wantReloads(1)
		w.wantEvents()
	})
}

func TestAgentIsAskedAFewTimesUntilItRenews(t *testing.T) {
	inWorld(t, options{agent: true}, func(t *testing.T, w *world) {
		first := w.disk()
		w.pass(65 * time.Hour)
		if sameLeaf(w.disk(), first) || w.count().issues > 8 {
			t.Fatalf("after 65 of 72 hours: %s on disk and %+v, want a new leaf from a few requests", w.disk(), w.count())
		}
		w.wantReloads(1)
		w.wantEvents()
	})
}

func TestShortLeavesAreNotRenewedInALoop(t *testing.T) {
	inWorld(t, options{}, func(t *testing.T, w *world) {
		w.ca.SetLeafTTL(2 * time.Minute) // one of them is backdating
		if err := w.rotator.Renew(t.Context()); err != nil {
			t.Fatal(err)
		}
		w.pass(10 * time.Minute)
		if issues := w.count().issues; issues < 18 || issues > 24 {
			t.Errorf("%d leaves in ten minutes, want one about every 30 s", issues)
		}
	})
}

func TestMonthOfOutagesSilenceAndClockJumps(t *testing.T) {
	forEachIssuer(t, func(t *testing.T, w *world) {
		random := rand.New(rand.NewPCG(4, 2026))
		end := time.Now().Add(30 * day)
		// No fault outlasts the tenth of a leaf's life that an agent leaves us.
		watchFor := func(d time.Duration) {
			for until := time.Now().Add(d); time.Now().Before(until); w.pass(10 * time.Minute) {
				if err := w.disk().ValidAt(time.Now()); err != nil {
					t.Fatalf("with %s to go, the bundle on disk is bad: %v", time.Until(end), err)
				}
			}
		}
		for time.Now().Before(end) {
			length := time.Duration(1+random.IntN(5)) * time.Hour
			switch random.IntN(6) {
			case 0:
				w.set(func() { w.outage = errDown })
			case 1:
				w.set(func() { w.outage = errSilence })
			case 2:
				w.skew.Store(int64(time.Duration(random.IntN(40)) * time.Hour))
			case 3:
				w.skew.Store(-int64(time.Duration(random.IntN(40)) * time.Hour))
			case 4:
				w.ca.Rotate(true)
				w.watch()
			case 5:
				w.crash(length, options{})
				length = 0
			}
			watchFor(length)
			w.set(func() { w.outage = nil })
			w.skew.Store(0)
			watchFor(time.Duration(1+random.IntN(30)) * time.Hour)

			if status := w.status(); status.Failing || !status.NotifiedNotAfter.Equal(w.disk().NotAfter()) || !w.disk().FromActiveKey() {
				t.Fatalf("not caught up an hour after a fault: %+v", status)
			}
		}
		if renewals := w.status().Renewals.OK; renewals < 10 || renewals > 45 {
			t.Errorf("%d renewals in a month, want one every day or two", renewals)
		}
	})
}

func TestRenewalFollowsASuspendAtOnceAndOnce(t *testing.T) {
	inWorld(t, options{}, func(t *testing.T, w *world) {
		first := w.disk()
		w.skew.Store(int64(50 * time.Hour))
		w.pass(clockCheckInterval)
		if sameLeaf(w.disk(), first) {
			t.Fatal("no renewal after the wall clock passed its time")
		}
		// By this node's clock, the new leaf too is past half its life.
		w.pass(time.Hour)
		if issues := w.count().issues; issues != 1 {
			t.Errorf("%d requests, want 1", issues)
		}
	})
}

func TestSuspendEndsTheWaitOnTheAgentsSchedule(t *testing.T) {
	inWorld(t, options{agent: true}, func(t *testing.T, w *world) {
		w.stop()
		w.manager.window = time.Hour
		w.crash(0, options{})
		w.pass(47 * time.Hour)
		before := w.count().issues
		w.skew.Store(int64(20 * time.Hour))
		w.pass(clockCheckInterval)
		if w.count().issues == before {
			t.Fatal("the agent was not asked after the wall clock jumped")
		}
	})
}

func TestOutagePastExpiryCostsFiveEventsAndNoFiles(t *testing.T) {
	forEachIssuer(t, func(t *testing.T, w *world) {
		first := w.disk()
		w.set(func() { w.outage = errDown })
		w.pass(5 * day)
		if status := w.status(); w.disk() != first || !status.Failing || !strings.Contains(status.LastError, errDown.Error()) {
			t.Fatalf("in the outage: %s on disk and status %+v, want the last good set and the cause", w.disk(), status)
		}
		if perMinute := float64(w.count().issues) / (5 * day).Minutes(); perMinute > 2 {
			t.Errorf("%.1f requests a minute, want backoff", perMinute)
		}

		w.set(func() { w.outage = nil })
		w.pass(maxRetry)
		w.wantEvents("renewal is failing: connection refused", "expires in 3h3", "expires in 4", "expired at", "works again")
		w.wantReloads(1)
		if w.status().Failing {
			t.Error("still failing after a renewal")
		}
	})
}

func TestBlipCostsNoEvent(t *testing.T) {
	inWorld(t, options{}, func(t *testing.T, w *world) {
		w.set(func() { w.outage = errDown })
		w.pass(time.Until(w.status().NextRenewal) + 5*time.Second)
		w.set(func() { w.outage = nil })
		w.pass(time.Minute)
		if w.status().Renewals.Failed == 0 {
			t.Fatal("the blip missed the renewal")
		}
		w.wantReloads(1)
		w.wantEvents()
	})
}

func TestRefusalIsAnnouncedAtOnceAndRetried(t *testing.T) {
	inWorld(t, options{}, func(t *testing.T, w *world) {
		w.set(func() { w.outage = &issuer.RefusedError{Err: errors.New("permission denied")} })
		w.pass(time.Until(w.status().NextRenewal))
		w.wantEvents("permission denied")
		w.set(func() { w.outage = nil })
		w.pass(time.Minute)
		w.wantEvents("permission denied", "works again")
	})
}

func TestLostGrantIsToldOnceAndRootsStillFollow(t *testing.T) {
	inWorld(t, options{}, func(t *testing.T, w *world) {
		first := w.disk()
		w.crash(0, options{forbidden: errors.New("no rule grants it")})
		w.ca.Rotate(true)
		w.watch()
		w.pass(2 * day)
		w.wantEvents("no rule grants it")
		if got := w.disk(); !sameLeaf(got, first) || !got.Roots().Equal(w.ca.Roots()) || w.count().issues != 0 {
			t.Errorf("%s on disk after %+v, want the old leaf beside the new roots", got, w.count())
		}
		if err := w.rotator.Renew(t.Context()); err == nil || !w.status().Failing {
			t.Errorf("Renew = %v and status %+v, want both to show the refusal", err, w.status())
		}
	})
}

func TestTaskThatLostItsRecordGetsANewBundle(t *testing.T) {
	forEachIssuer(t, func(t *testing.T, w *world) {
		w.set(func() { w.saved, w.outage = state.Contents{}, errDown })
		w.crash(0, options{})
		w.pass(time.Hour)
		w.set(func() { w.outage = nil })
		w.pass(maxRetry)
		w.wantEvents("renewal is failing", "works again")
		w.wantReloads(1)
	})
}

func TestFilesNeverRunAheadOfTheRecord(t *testing.T) {
	inWorld(t, options{}, func(t *testing.T, w *world) {
		first := w.disk()
		w.set(func() { w.saveError = errors.New("no space left") })
		w.pass(41 * time.Hour)
		if w.disk() != first {
			t.Fatal("published a bundle that a crash would take back")
		}
		w.set(func() { w.saveError = nil })
		w.pass(maxRetry)
		w.wantEvents("no space left", "works again")
		w.wantReloads(1)
	})
}

func TestRenewOnRequest(t *testing.T) {
	forEachIssuer(t, func(t *testing.T, w *world) {
		first := w.disk()
		err := w.rotator.Renew(t.Context())
		switch renewed := !sameLeaf(w.disk(), first); {
		case w.onDemand && (err != nil || !renewed):
			t.Errorf("Renew = %v with %s on disk, want a new leaf there", err, w.disk())
		case !w.onDemand && (err == nil || renewed || !strings.Contains(err.Error(), `issuer = "servers"`)):
			t.Errorf("Renew = %v, want the reason why an agent cannot", err)
		}
		w.pass(time.Minute)
		w.wantEvents()
	})
}

func TestFirstBundle(t *testing.T) {
	denied := errors.New("denied")
	for name, test := range map[string]struct {
		outage, want error
		wantAfter    time.Duration
	}{
		"refusal ends the wait":           {&issuer.RefusedError{Err: denied}, denied, 0},
		"new token gets time to spread":   {&issuer.RefusedError{Err: denied, GracePeriod: 3 * time.Second}, denied, 3 * time.Second},
		"outage is retried until the end": {errDown, errDown, time.Minute},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, options{}, func(t *testing.T, w *world) {
				w.set(func() { w.outage = test.outage })
				ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
				defer cancel()
				began := time.Now()
				_, err := w.rotator.fetchFirst(ctx, func(error) {})
				if took := time.Since(began); !errors.Is(err, test.want) || took < test.wantAfter || took > test.wantAfter+maxStartRetry {
					t.Errorf("First = %v after %s, want %v after %s", err, took, test.want, test.wantAfter)
				}
			})
		})
	}
}

func TestFailedAttemptsDoNotRewriteTheKey(t *testing.T) {
	forEachIssuer(t, func(t *testing.T, w *world) {
		w.set(func() { w.outage = errDown })
		w.pass(60 * time.Hour)
		saved := read(w, func() state.Status { return w.saved.Status })
		if got := w.count().keyWrites; got > 0 || !saved.Failing || saved.Renewals.Failed < 100 {
			t.Errorf("%d writes of the key, and the saved status is %+v; want none, and the failures saved", got, saved)
		}
	})
}
