package sibling

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// fakeAgent answers in memory, so that time can be simulated. e2e/deliver holds
// its error texts against real agents.
type fakeAgent struct {
	mu sync.Mutex
	// state is nil for a token that may not read the job.
	state *api.TaskState
	down  bool
	// serversSilent hangs what the agent must ask its servers.
	serversSilent bool
	status        int
	text          string
	reloads       []string
}

func (f *fakeAgent) RoundTrip(r *http.Request) (*http.Response, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	w := httptest.NewRecorder()
	switch {
	case r.Context().Err() != nil:
		return nil, r.Context().Err()
	case f.down:
		return nil, syscall.ECONNREFUSED
	case r.Method == http.MethodGet && f.serversSilent:
		<-r.Context().Done()
		return nil, r.Context().Err()
	case r.Method == http.MethodGet && f.state == nil:
		http.Error(w, "Permission denied", http.StatusForbidden)
	case r.Method == http.MethodGet:
		_ = json.NewEncoder(w).Encode(api.Allocation{
			TaskGroup: "group", TaskStates: map[string]*api.TaskState{"app": f.state},
			Job: &api.Job{TaskGroups: []*api.TaskGroup{{Name: new("group"), Tasks: []*api.Task{
				{Name: "app"}, {Name: "certs", Lifecycle: &api.TaskLifecycle{Hook: api.TaskLifecycleHookPrestart, Sidecar: true}},
			}}}},
		})
	case f.status != 0:
		http.Error(w, f.text, f.status)
	default:
		body, _ := io.ReadAll(r.Body)
		if strings.Contains(string(body), probeTask) {
			http.Error(w, "Could not find task runner for task: "+probeTask, http.StatusInternalServerError)
			break
		}
		f.reloads = append(f.reloads, fmt.Sprint(r.URL.RequestURI(), " ", r.Header.Get("X-Nomad-Token"), " ", string(body)))
		fmt.Fprint(w, "{}")
	}
	return w.Result(), nil
}

func (f *fakeAgent) set(change func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change()
}

type reloadTest struct {
	*allocation
	agent *fakeAgent
	group *Group
	app   *Sibling
	// run is what the host's processes show of app.
	run *processes
}

func simulate(t *testing.T, mode config.ChangeMode, story func(*testing.T, reloadTest)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r := reloadTest{allocation: newAllocation(t), agent: &fakeAgent{}, run: &processes{}}
		supplier := r.supplier("certs", "app")
		supplier.NomadToken = "own-token"
		supplier.Config.Deliver[0].ChangeMode, supplier.Config.Deliver[0].ChangeSignal = mode, syscall.SIGUSR2
		r.group = supply(t, supplier)
		r.app = r.group.siblings[0]
		r.app.findProcesses = func(context.Context) processes { return *r.run }
		client, err := api.NewClient(&api.Config{Address: "http://fake.invalid", HttpClient: &http.Client{Transport: r.agent}})
		testkit.Must(t, err)
		r.group.agent.allocations = client.Allocations()
		story(t, r)
	})
}

// reload does what a subscription does when the leaf has changed.
func (r reloadTest) reload(t *testing.T) error {
	if mode := r.app.method(deliver.Change{Leaf: true}).Mode; mode != config.ChangeNoop {
		return r.app.Reload(t.Context(), mode)
	}
	return deliver.ErrNotNeeded
}

func (r reloadTest) wantReload(t *testing.T, want error, reloadsSoFar int) {
	t.Helper()
	if err := r.reload(t); !errors.Is(err, want) || len(r.agent.reloads) != reloadsSoFar {
		t.Fatalf("Reload = %v after the requests %q, want %v after %d", err, r.agent.reloads, want, reloadsSoFar)
	}
}

func (r reloadTest) watch(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	var watcher sync.WaitGroup
	watcher.Go(func() { r.group.Watch(ctx) })
	t.Cleanup(func() {
		cancel()
		watcher.Wait()
	})
}

func TestASignalWaitsUntilTheTaskHasHadTimeForAHandler(t *testing.T) {
	simulate(t, config.ChangeSignal, func(t *testing.T, r reloadTest) {
		// The servers still show the start before this one.
		r.agent.state = &api.TaskState{State: "running", StartedAt: time.Now()}
		time.Sleep(time.Hour)
		*r.run = processes{started: time.Now(), certain: true}
		publish(t, r.group)
		time.Sleep(handlerGracePeriod - time.Millisecond)
		r.wantReload(t, wait.ErrNotReady, 0)
		time.Sleep(time.Millisecond)
		r.wantReload(t, nil, 1)
		for _, want := range []string{"/v1/client/allocation/id/signal?", "namespace=prod", " own-token ", `"Task":"app"`, `"SIGUSR2"`} {
			if !strings.Contains(r.agent.reloads[0], want) {
				t.Errorf("the request %q lacks %q", r.agent.reloads[0], want)
			}
		}
	})
}

func TestSilentNomadServersHardlyDelayAReload(t *testing.T) {
	simulate(t, config.ChangeRestart, func(t *testing.T, r reloadTest) {
		r.agent.serversSilent = true
		began := time.Now()
		r.wantReload(t, nil, 1)
		if took := time.Since(began); took > 2*time.Second {
			t.Errorf("took %s, though the local agent can reload by itself", took)
		}
	})
}

func TestReloadWaitsQuietlyForARestartedAgentToOpenItsAPI(t *testing.T) {
	simulate(t, config.ChangeSignal, func(t *testing.T, r reloadTest) {
		r.group.recovered, r.agent.down = true, true
		r.wantReload(t, wait.ErrNotReady, 0)
		time.Sleep(recoveryGracePeriod)
		r.wantReload(t, syscall.ECONNREFUSED, 0)
	})
}

func TestAFinishedTaskIsNotRestarted(t *testing.T) {
	simulate(t, config.ChangeRestart, func(t *testing.T, r reloadTest) {
		r.agent.state = &api.TaskState{State: "running", StartedAt: time.Now()}
		r.wantReload(t, nil, 1)
		r.agent.state.State = "dead"
		time.Sleep(serverLag)
		r.wantReload(t, deliver.ErrNotNeeded, 1)
	})
}

func TestWithoutReadJobATaskThatIsNotRunningIsOwedNothing(t *testing.T) {
	simulate(t, config.ChangeSignal, func(t *testing.T, r reloadTest) {
		r.wantReload(t, wait.ErrNotReady, 0) // it cannot have run for long
		time.Sleep(handlerGracePeriod)
		r.agent.status, r.agent.text = http.StatusInternalServerError, "Task not running"
		r.wantReload(t, deliver.ErrNotNeeded, 0)
	})
}

func TestRetriesEndForProcessesThatNomadNeverCallsRunning(t *testing.T) {
	simulate(t, config.ChangeRestart, func(t *testing.T, r reloadTest) {
		*r.run = processes{started: time.Now(), certain: true}
		r.agent.status, r.agent.text = http.StatusInternalServerError, "Task not running"
		r.wantReload(t, wait.ErrNotReady, 0)
		time.Sleep(notRunningTimeout)
		r.wantReload(t, deliver.ErrNotNeeded, 0)
	})
}

func TestWhetherToReload(t *testing.T) {
	written := time.Now()
	at := func(seconds int) time.Time { return written.Add(time.Duration(seconds) * time.Second) }
	running := func(started int) *api.TaskState {
		return &api.TaskState{State: "running", StartedAt: at(started)}
	}
	restarted := running(-100)
	restarted.Events = []*api.TaskEvent{{Type: api.TaskStarted, Time: at(-1).UnixNano()}}

	// Times are in seconds from the writing of the files.
	for name, test := range map[string]struct {
		now             int
		run             processes
		state           *api.TaskState
		signal, restart error
	}{
		"long running":                        {0, processes{at(-100), true}, running(-100), nil, nil},
		"just restarted, unknown to servers":  {0, processes{at(-1), true}, running(-100), wait.ErrNotReady, nil},
		"just restarted, known only to them":  {0, processes{}, restarted, wait.ErrNotReady, nil},
		"running, though servers say pending": {0, processes{at(-100), true}, &api.TaskState{State: "pending"}, nil, nil},
		"started with the new files":          {2, processes{at(1), true}, running(-100), deliver.ErrNotNeeded, deliver.ErrNotNeeded},
		"a container that started later":      {2, processes{at(1), false}, running(1), deliver.ErrNotNeeded, deliver.ErrNotNeeded},
		"the same, before servers know":       {2, processes{at(1), false}, running(-100), wait.ErrNotReady, wait.ErrNotReady},
		"a process that imitates the task":    {61, processes{at(60), false}, running(-100), nil, nil},
		"unseen, and perhaps started first":   {10, processes{}, running(1), nil, nil},
		"unseen, and surely started later":    {10, processes{}, running(3), deliver.ErrNotNeeded, deliver.ErrNotNeeded},
		"pending, as far as servers know yet": {1, processes{}, &api.TaskState{State: "pending"}, wait.ErrNotReady, wait.ErrNotReady},
		"still pending":                       {5, processes{}, &api.TaskState{State: "pending"}, deliver.ErrNotNeeded, deliver.ErrNotNeeded},
		"nothing known":                       {0, processes{}, nil, nil, nil},
	} {
		seen := observation{now: at(test.now), written: written, processes: test.run, state: test.state}
		for mode, want := range map[config.ChangeMode]error{config.ChangeSignal: test.signal, config.ChangeRestart: test.restart} {
			if got := seen.decide(mode); !errors.Is(got, want) {
				t.Errorf("%s, %s: got %v, want %v", name, mode, got, want)
			}
		}
	}
}

func TestReloadFailuresNameTheirFixAndNoToken(t *testing.T) {
	for want, agent := range map[string]*fakeAgent{
		"set nomad { address } and its TLS files":              {down: true},
		`namespace "prod" { capabilities = ["alloc-lifecycle"`: {status: 403, text: "Permission denied"},
		"set nomad { address } to this client":                 {status: 404, text: `Unknown allocation "id"`},
		"expects TLS":                                          {status: 400, text: "Client sent an HTTP request to an HTTPS server."},
		`answered 502: "bad [token]"`:                          {status: 502, text: "bad own-token"},
	} {
		simulate(t, config.ChangeRestart, func(t *testing.T, r reloadTest) {
			r.agent.down, r.agent.status, r.agent.text = agent.down, agent.status, agent.text
			wantError(t, r.reload(t), want)
		})
	}
}

func TestAnAgentOutOfReachIsReportedOnceAndSoIsItsReturn(t *testing.T) {
	simulate(t, config.ChangeSignal, func(t *testing.T, r reloadTest) {
		r.startTask(t, "app")
		r.agent.down = true
		r.watch(t)
		time.Sleep(10 * time.Second)
		r.wantEvents(t, "cannot be reloaded: no answer from the Nomad agent")
		time.Sleep(time.Hour)
		r.agent.set(func() { r.agent.down = false })
		time.Sleep(maxRetry)
		r.wantEvents(t, "cannot be reloaded", "can now be reloaded")
	})
}

func TestRecoveryWaitsQuietlyForTheAgentToOpen(t *testing.T) {
	simulate(t, config.ChangeSignal, func(t *testing.T, r reloadTest) {
		r.group.recovered, r.agent.down = true, true
		r.watch(t)
		time.Sleep(time.Minute)
		r.agent.set(func() { r.agent.down = false })
		time.Sleep(time.Hour)
		r.wantEvents(t)
	})
}

func TestWithoutTheAPIAnUnclaimedNameIsStillReportedOnce(t *testing.T) {
	simulate(t, config.ChangeNoop, func(t *testing.T, r reloadTest) {
		r.agent.down = true
		r.watch(t)
		time.Sleep(time.Minute)
		r.wantEvents(t, `No task "app" has started`)
		r.wantMounts(t, 1) // it may yet start
		r.group.Close()
		r.wantEvents(t, `No task "app" has started`)
		r.wantMounts(t, 0)
	})
}

func TestAPoststopSiblingKeepsItsFilesHoweverShortTheJob(t *testing.T) {
	simulate(t, config.ChangeNoop, func(t *testing.T, r reloadTest) {
		r.agent.state = &api.TaskState{State: "pending"}
		r.group.Watch(ended())
		r.group.Close()
		r.wantMounts(t, 1)
		r.wantEvents(t)
	})
}

func TestWithoutTheAPIASiblingThatStartedFirstIsReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := newAllocation(t)
		a.startTask(t, "app")
		supply(t, a.supplier("certs", "app")).Watch(t.Context())
		a.wantEvents(t, `Task "app" started before its certificate was written`)
	})
}
