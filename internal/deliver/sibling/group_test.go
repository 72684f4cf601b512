package sibling

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs/taskfstest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// allocation is a directory as Nomad has it when prestart tasks start.
type allocation struct {
	dir string

	mu     sync.Mutex
	events []string
}

func newAllocation(t *testing.T) *allocation {
	t.Helper()
	testkit.NeedRoot(t, "to mount or to change owners")
	a := &allocation{dir: filepath.Join(t.TempDir(), "id")}
	testkit.Must(t, os.MkdirAll(a.path(sharedDir), 0o777))
	t.Cleanup(func() {
		for _, mount := range a.mounts(t) {
			testkit.Must(t, unix.Unmount(mount, 0))
		}
	})
	return a
}

func (a *allocation) path(name string) string { return filepath.Join(a.dir, name) }

func (a *allocation) mounts(t *testing.T) (points []string) {
	t.Helper()
	table, err := os.ReadFile("/proc/self/mounts")
	testkit.Must(t, err)
	return slices.DeleteFunc(strings.Fields(string(table)), func(word string) bool { return !strings.HasPrefix(word, a.dir+"/") })
}

func (a *allocation) wantMounts(t *testing.T, want int) {
	t.Helper()
	if got := a.mounts(t); len(got) != want {
		t.Errorf("the mounts are %q, want %d", got, want)
	}
}

// supplier has an agent that nothing listens for, unless the test sets one.
func (a *allocation) supplier(name string, siblings ...string) Supplier {
	s := Supplier{Task: nomad.Task{AllocDir: a.dir, AllocID: "id", Namespace: "prod", Name: name}, Nomad: endpoint.Endpoint{Address: "unix://" + a.path("none")}}
	s.Event = func(message string) {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.events = append(a.events, message)
	}
	for _, sibling := range siblings {
		s.Config.Deliver = append(s.Config.Deliver, config.Deliver{Task: sibling, Owner: "999", ChangeMode: config.ChangeNoop})
	}
	return s
}

func (a *allocation) wantEvents(t *testing.T, want ...string) {
	t.Helper()
	a.mu.Lock()
	defer a.mu.Unlock()
	if !slices.EqualFunc(a.events, want, strings.Contains) {
		t.Errorf("the events are %q, want %q", a.events, want)
	}
}

// startTask does to a task's directory what Nomad does before it starts one.
func (a *allocation) startTask(t *testing.T, name string) {
	t.Helper()
	testkit.Must(t, os.MkdirAll(a.path(name+"/local"), 0o777))
}

func supply(t *testing.T, s Supplier) *Group {
	t.Helper()
	group := New(s)
	testkit.Must(t, group.Open())
	publish(t, group)
	return group
}

func publish(t *testing.T, group *Group) {
	t.Helper()
	for _, sibling := range group.siblings {
		_, err := sibling.Publish(consultest.NewCA(t).Bundle("db"))
		testkit.Must(t, err)
	}
}

// ended lets Watch learn nothing, as in a job that is over at once.
func ended() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want an error with %q", err, text)
	}
}

func TestNothingThatAnEarlierTaskLeftSteersTheMount(t *testing.T) {
	for kind, leave := range taskfstest.NewOutside(t).Leftovers() {
		for _, name := range []string{"app", "app/secrets", "app/secrets/tls", "app/secrets/" + mountMarker, claimsDir} {
			t.Run(kind+" for "+name, func(t *testing.T) {
				a := newAllocation(t)
				testkit.Must(t, os.MkdirAll(filepath.Dir(a.path(name)), 0o777))
				testkit.Must(t, leave(a.path(name)))
				supply(t, a.supplier("certs", "app"))

				if got := a.mounts(t); !slices.Equal(got, []string{a.path("app/secrets")}) {
					t.Errorf("the mounts are %q", got)
				}
				for _, file := range []string{"tls/key.pem", mountMarker} {
					_, err := os.Stat(a.path("app/secrets/" + file))
					testkit.Must(t, err)
				}
			})
		}
	}
}

func TestARestartedSupplierKeepsTheMountInUse(t *testing.T) {
	a := newAllocation(t)
	first := supply(t, a.supplier("certs", "app"))
	a.startTask(t, "app")
	testkit.Must(t, os.WriteFile(a.path("app/secrets/token"), nil, 0o600))
	first.Close()

	supply(t, a.supplier("certs", "app"))
	a.wantMounts(t, 1)
	_, err := os.Stat(a.path("app/secrets/token"))
	testkit.Must(t, err)
	a.wantEvents(t)
}

func TestNoKeyGoesToDiskOnceTheMountIsGone(t *testing.T) {
	a := newAllocation(t)
	group := supply(t, a.supplier("certs", "app"))
	testkit.Must(t, unix.Unmount(a.path("app/secrets"), 0))
	publish(t, group)
	testkit.Must(t, unix.Unmount(a.path("app/secrets"), 0))
	if beneath, err := os.ReadDir(a.path("app/secrets")); err != nil || len(beneath) > 0 {
		t.Errorf("on disk: %v, %v", beneath, err)
	}
}

func TestOnlyOneOfManySuppliersGetsASibling(t *testing.T) {
	a := newAllocation(t)
	errs := make([]error, 8)
	var suppliers sync.WaitGroup
	for i := range errs {
		suppliers.Go(func() { errs[i] = New(a.supplier(strings.Repeat("s", i+1), "app")).Open() })
	}
	suppliers.Wait()
	if errs = slices.DeleteFunc(errs, func(err error) bool { return err == nil }); len(errs) != 7 {
		t.Fatalf("%d of 8 were refused, want 7", len(errs))
	}
	wantError(t, errs[0], "delivers to it already")
	a.wantMounts(t, 1)

	err := New(a.supplier("app")).Open()
	wantError(t, err, "has a certificate of its own")
}

func TestClaimsOfThisVersionAreKeptAndLaterOnesRefused(t *testing.T) {
	a := newAllocation(t)
	testkit.Must(t, os.Mkdir(a.path(".leaf-suppliers"), 0o700))
	testkit.Must(t, os.Symlink("v1:certs", a.path(".leaf-suppliers/app")))
	testkit.Must(t, os.Symlink("v2:certs", a.path(".leaf-suppliers/next")))
	supply(t, a.supplier("certs", "app"))
	err := New(a.supplier("certs", "next")).Open()
	wantError(t, err, "newer version")
}

func TestABadNameUndoesTheWholeStart(t *testing.T) {
	for _, name := range []string{"alloc", "..", ".", "", "a/b", claimsDir, "certs"} {
		a := newAllocation(t)
		err := New(a.supplier("certs", "app", name)).Open()
		wantError(t, err, "name another task")
		a.wantMounts(t, 0)
		a.wantEvents(t)
	}
}

func TestCloseRemovesOnlyWhatNoTaskTook(t *testing.T) {
	a := newAllocation(t)
	group := supply(t, a.supplier("certs", "app", "typo"))
	a.startTask(t, "app")
	group.Watch(ended())
	group.Close()
	publish(t, group)

	a.wantMounts(t, 1)
	a.wantEvents(t, `No task "typo" has started`)
	if _, err := os.Stat(a.path("typo")); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the unclaimed directory: %v", err)
	}
}

func TestOwners(t *testing.T) {
	for text, want := range map[string]taskfs.Owner{
		"999": {UID: 999, GID: 999}, "999:70": {UID: 999, GID: 70},
		"root": {}, "root:70": {GID: 70}, "70:root": {UID: 70},
	} {
		if got, err := lookUpOwner(text); got != want || err != nil {
			t.Errorf("%q is %v, %v, want %v", text, got, err, want)
		}
	}
	for text, want := range map[string]string{
		"no-such-user": "write numbers", "root:no-such-group": "write numbers",
		"4294967295": "out of range", "1:4294967296": "out of range",
	} {
		_, err := lookUpOwner(text)
		wantError(t, err, want)
	}
}
