package rotate

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

func (w *world) renew() {
	w.t.Helper()
	if err := w.rotator.Renew(w.t.Context()); err != nil {
		w.t.Fatal(err)
	}
	w.pass(0)
}

func TestOwedReloadSurvivesACrash(t *testing.T) {
	inWorld(t, options{}, func(t *testing.T, w *world) {
		first := w.disk()
		w.set(func() { w.reloadError = wait.ErrNotReady })
		w.renew()
		w.pass(time.Hour)
		if status := w.status(); !status.NotifiedNotAfter.Equal(first.NotAfter()) || status.Failing || status.Reloads.Failed > 0 {
			t.Fatalf("status %+v, want the old bundle as notified and no failure", status)
		}
		w.stop()
		w.set(func() { w.reloadError = nil })
		w.crash(0, options{})
		w.wantReloads(1)

		w.crash(0, options{})
		w.pass(time.Hour)
		w.wantReloads(1)
		w.wantEvents()
	})
}

func TestFailedReloadIsReportedOnceAndTriedAgain(t *testing.T) {
	inWorld(t, options{}, func(t *testing.T, w *world) {
		w.set(func() { w.reloadError = errors.New("exited with code 1") })
		w.renew()
		w.pass(time.Hour)
		if status := w.status(); !status.Failing || status.Reloads.Failed < 60 || status.Reloads.Failed > 130 {
			t.Fatalf("status %+v, want it failing about once a minute", status)
		}
		w.set(func() { w.reloadError = nil })
		w.pass(maxRetry)
		w.wantReloads(1)
		w.wantEvents("exited with code 1", "has its current certificate again")
	})
}

func TestReloadsHaveAFloorAndEndOnTheLatestSet(t *testing.T) {
	inWorld(t, options{}, func(t *testing.T, w *world) {
		for range 200 {
			w.renew()
			w.pass(100 * time.Millisecond)
		}
		w.pass(reloadInterval)
		if n, most := len(w.reloads()), reloadBurst+int(25*time.Second/reloadInterval); n > most {
			t.Fatalf("%d reloads in 25 s, want at most %d", n, most)
		}
		w.wantLatestLoaded()
	})
}

func TestSplayEndsBeforeTheLoadedLeafDoes(t *testing.T) {
	const splay = 10000 * day
	inWorld(t, options{splay: splay}, func(t *testing.T, w *world) {
		w.renew()
		w.wantReloads(0)
		w.pass(36 * time.Hour)
		if len(w.reloads()) == 0 {
			t.Fatal("no reload in half the loaded leaf's life")
		}
	})
	inWorld(t, options{splay: splay}, func(t *testing.T, w *world) {
		w.pass(20 * time.Hour)
		w.renew()
		w.skew.Store(int64(53 * time.Hour))
		w.pass(clockCheckInterval)
		if len(w.reloads()) == 0 {
			t.Fatal("no reload after the clock jumped past the loaded leaf's expiry")
		}
	})
}

func TestDamagedFilesAreRewrittenWithoutAReload(t *testing.T) {
	inWorld(t, options{}, func(t *testing.T, w *world) {
		first := w.disk()
		for range 3 {
			w.set(func() { w.onDisk = nil })
			w.pass(maxCheckInterval)
			if w.disk() != first {
				t.Fatalf("%v on disk, want the bundle from the record", w.disk())
			}
		}
		w.wantReloads(0)
		w.wantEvents("wrote them again")
	})
}

func TestNoReloadUntilTheFilesAreWritten(t *testing.T) {
	inWorld(t, options{}, func(t *testing.T, w *world) {
		first := w.disk()
		w.set(func() { w.writeError = errors.New("no space left") })
		if err := w.rotator.Renew(t.Context()); err == nil || !strings.Contains(err.Error(), "no space left") {
			t.Errorf("Renew = %v, want the write's error", err)
		}
		w.pass(time.Hour)
		w.wantReloads(0)
		if status := w.status(); !status.Failing || !status.NotAfter.Equal(first.NotAfter()) {
			t.Errorf("status %+v, want it failing, with the expiry of what is on disk", status)
		}
		w.set(func() { w.writeError = nil })
		w.pass(maxReloadRetry)
		w.wantReloads(1)
		w.wantEvents("no space left", "up to date again")
	})
}

func TestProgramThatNeedsNoTellingCountsAsTold(t *testing.T) {
	inWorld(t, options{noReload: true}, func(t *testing.T, w *world) {
		w.renew()
		if status := w.status(); !status.NotifiedNotAfter.Equal(w.disk().NotAfter()) {
			t.Errorf("told expiry %s, want that on disk, %s", status.NotifiedNotAfter, w.disk().NotAfter())
		}
	})
}

func TestEachSubscriberOfATaskIsTrackedApart(t *testing.T) {
	var latest atomic.Pointer[identity.Bundle]
	stuck := deliver.Subscriber{
		Name:    "web/socket",
		Publish: func(bundle *identity.Bundle) (bool, error) { return latest.Swap(bundle) != bundle, nil },
		Reload: func(ctx context.Context, _ config.ChangeMode) error {
			<-ctx.Done()
			return ctx.Err()
		},
		Method:  func(deliver.Change) deliver.Method { return deliver.Method{Mode: config.ChangeSignal} },
		AtStart: func() deliver.ProgramState { return deliver.NotStarted },
	}
	inWorld(t, options{subscribers: []deliver.Subscriber{stuck}}, func(t *testing.T, w *world) {
		first := w.disk()
		testkit.Must(t, w.rotator.Renew(t.Context()))
		w.pass(time.Minute)
		w.wantReloads(1)
		record := w.rotator.Record
		if latest.Load() != w.disk() || record.Notified("web") != w.disk() || record.Notified(stuck.Name) != first {
			t.Errorf("the stuck subscriber has %s and has loaded %s; want %s and %s", latest.Load(), record.Notified(stuck.Name), w.disk(), first)
		}
	})
}
