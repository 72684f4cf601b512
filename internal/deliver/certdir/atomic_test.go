package certdir

import (
	"bytes"
	"errors"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func rotations(t testing.TB, count int) (sets []*identity.Bundle) {
	ca := consultest.NewCA(t)
	for range count {
		sets = append(sets, ca.Bundle("web"))
		ca.Rotate(true)
	}
	return sets
}

// inMemory makes secrets/ the tmpfs of 1 MiB that it is under Nomad.
func (k task) inMemory(t testing.TB) {
	t.Helper()
	testkit.Must(t, unix.Mount("tmpfs", k.path(".."), "tmpfs", 0, "size=1m"))
	t.Cleanup(func() { testkit.Must(t, unix.Unmount(k.path(".."), 0)) }) // fails if a descriptor leaked
}

func TestAReaderInATightLoopSeesOnlyWholeBundles(t *testing.T) {
	k, sets := newTask(t), rotations(t, 2)
	if os.Geteuid() == 0 {
		k.inMemory(t)
	}
	dir := k.dir()
	k.publish(t, dir, sets[0], true)
	whole := [][]byte{append(sets[0].KeyPEM(), sets[0].ChainPEM()...), append(sets[1].KeyPEM(), sets[1].ChainPEM()...)}

	var stop atomic.Bool
	var reader sync.WaitGroup
	progress := make(chan struct{}, 1)
	reader.Go(func() {
		defer close(progress)
		for !stop.Load() {
			data, err := os.ReadFile(k.path(combinedFile))
			if !bytes.Equal(data, whole[0]) && !bytes.Equal(data, whole[1]) {
				t.Errorf("read %d bytes that are neither set (%v)", len(data), err)
				return
			}
			current, _ := os.Readlink(k.path(dataLink))
			runtime.Gosched()
			data = append(k.read(current+"/"+keyFile), k.read(current+"/"+certFile)...)
			if !bytes.Equal(data, whole[0]) && !bytes.Equal(data, whole[1]) {
				t.Errorf("the directory that ..data named a moment ago gave %d bytes that are neither set", len(data))
				return
			}
			select {
			case progress <- struct{}{}:
			default:
			}
		}
	})
	defer reader.Wait()
	defer stop.Store(true)
	for i := range 1000 {
		k.publish(t, dir, sets[(i+1)%2], true)
		<-progress // a reader may lag by maxRetired sets, and no more
	}
}

func TestAReplacedKeyGoesOnceReadersHaveHadTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k, sets := newTask(t), rotations(t, 2*maxRetired)
		dir := k.dir()
		for _, bundle := range sets {
			k.publish(t, dir, bundle, true)
		}
		if got := len(k.sets()); got != maxRetired+1 {
			t.Errorf("%d sets are kept after a burst, want %d", got, maxRetired+1)
		}
		time.Sleep(time.Minute)
		k.publish(t, dir, sets[len(sets)-1], false)
		if got := k.sets(); len(got) != 1 {
			t.Errorf("a minute later the bundles are %q, want only the current one", got)
		}
	})
}

// publishUntil ends the publishing goroutine before the given step, with no
// chance to clean up.
func publishUntil(dir *Dir, bundle *identity.Bundle, step int) (finished bool, err error) {
	dir.beforeStep = func() {
		if step--; step < 0 {
			runtime.Goexit()
		}
	}
	var publisher sync.WaitGroup
	publisher.Go(func() {
		_, err = dir.Publish(bundle)
		finished = true
	})
	publisher.Wait()
	return finished, err
}

func TestACrashAtAnyStepLeavesTheOldBundleOrTheNew(t *testing.T) {
	sets, k := rotations(t, 4), newTask(t)
	rapid.Check(t, func(rt *rapid.T) {
		testkit.Must(t, os.RemoveAll(k.path(".")))
		dir := k.dir()
		var current *identity.Bundle
		for range rapid.IntRange(1, 6).Draw(rt, "publishes") {
			next := sets[rapid.IntRange(0, len(sets)-1).Draw(rt, "set")]
			finished, err := publishUntil(dir, next, rapid.IntRange(0, 16).Draw(rt, "crash at step"))
			if !finished {
				dir = k.dir()
			}
			switch {
			case err != nil:
				rt.Fatal(err)
			case k.holds(next):
				current = next
			case finished:
				rt.Fatal("Publish returned without the new bundle in place")
			case current != nil && !k.holds(current):
				rt.Fatal("the files are neither the old bundle nor the new")
			case current == nil && slices.ContainsFunc([]string{certFile, keyFile, caFile, combinedFile}, func(name string) bool { return k.read(name) != nil }):
				rt.Fatal("part of the first bundle is visible")
			}
		}
		for range 2 { // the second, as a new plugin, keeps no replaced bundle
			if _, err := k.dir().Publish(sets[0]); err != nil || !k.holds(sets[0]) {
				rt.Fatalf("Publish after the crashes: %v", err)
			}
		}
		if left := k.sets(); len(left) != 1 {
			rt.Fatalf("the crashes left %q", left)
		}
	})
}

func (k task) fill(t *testing.T) {
	t.Helper()
	hog, err := os.OpenFile(k.path("../hog"), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	testkit.Must(t, err)
	defer hog.Close()
	if _, err := hog.Write(make([]byte, 2<<20)); !errors.Is(err, unix.ENOSPC) {
		t.Fatalf("fill secrets/: %v", err)
	}
}

func TestRenewalsGoOnWhileTheTaskKeepsSecretsFull(t *testing.T) {
	testkit.NeedRoot(t, "to mount or to change owners")
	synctest.Test(t, func(t *testing.T) {
		k := newTask(t)
		k.inMemory(t)
		dir := k.dir()
		for i, bundle := range rotations(t, 8) {
			k.publish(t, dir, bundle, true)
			k.fill(t)
			if i%3 == 2 {
				time.Sleep(time.Minute)
				k.publish(t, dir, bundle, false)
				k.fill(t)
			}
		}
	})
}

func TestWithNoRoomAtAllTheOldBundleStays(t *testing.T) {
	testkit.NeedRoot(t, "to mount or to change owners")
	k, sets := newTask(t), rotations(t, 2)
	k.inMemory(t)
	dir := k.dir()
	k.publish(t, dir, sets[0], true)
	testkit.Must(t, os.Remove(k.path(reserveFile)))
	k.fill(t)

	written, err := dir.Publish(sets[1])
	if written || err == nil || !strings.Contains(err.Error(), `secrets/ of task "web" is full`) {
		t.Errorf("Publish = %t, %v, want an error that names the cause", written, err)
	}
	if !k.holds(sets[0]) || len(k.sets()) != 1 {
		t.Errorf("the old bundle is not alone and whole: %q", k.sets())
	}
	testkit.Must(t, os.Remove(k.path("../hog")))
	k.publish(t, dir, sets[1], true)
}

func BenchmarkPublish(b *testing.B) {
	sets := rotations(b, 2)
	for name, period := range map[string]int{"intact": 1, "changed": 2} {
		b.Run(name, func(b *testing.B) {
			k := newTask(b)
			if os.Geteuid() == 0 {
				k.inMemory(b)
			}
			dir := k.dir()
			for i := 0; b.Loop(); i++ {
				_, err := dir.Publish(sets[i%period])
				testkit.Must(b, err)
			}
		})
	}
}
