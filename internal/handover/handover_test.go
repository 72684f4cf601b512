package handover

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/account"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// allocation is laid out as Nomad lays one out, with the tasks "web" and "side".
type allocation struct {
	t  testing.TB
	id string
	// dir is beside the directories of the allocations before and after.
	dir string
}

func newAllocation(t testing.TB) allocation {
	testkit.NeedRoot(t, "to change owners")
	return layOut(t, t.TempDir(), "first")
}

func layOut(t testing.TB, base, id string) allocation {
	a := allocation{t, id, filepath.Join(base, id)}
	for _, name := range []string{"alloc", "alloc/data", "alloc/tmp", "alloc/logs", "web/local", "web/secrets", "web/private", "side/local"} {
		a.put(name+"/", 65534, 0o777)
	}
	return a
}

// next moves the sticky disk to a new allocation.
func (a allocation) next() allocation {
	next := layOut(a.t, filepath.Dir(a.dir), a.id+"+")
	for _, name := range []string{"alloc/data", "web/local", "side/local"} {
		testkit.Must(a.t, unix.Rename(a.path(name), next.path(name)))
	}
	next.put("web/local/", 65534, 0o777)
	return next
}

func (a allocation) path(name string) string { return filepath.Join(a.dir, name) }

// put makes a file, or a directory if the name ends in a slash.
func (a allocation) put(name string, id int, mode uint32) {
	a.t.Helper()
	path := a.path(name)
	if strings.HasSuffix(name, "/") {
		testkit.Must(a.t, os.MkdirAll(path, 0o755))
	} else {
		testkit.Must(a.t, os.MkdirAll(filepath.Dir(path), 0o755))
		testkit.Must(a.t, os.WriteFile(path, nil, 0o600))
	}
	testkit.Must(a.t, os.Chown(path, id, id))
	testkit.Must(a.t, unix.Chmod(path, mode))
}

func (a allocation) task(name string, uid uint32) Task {
	return Task{Task: nomad.Task{AllocID: a.id, AllocDir: a.dir, Name: name}, UID: uid, BootID: "boot"}
}

func (a allocation) start(name string, uid uint32) Result {
	a.t.Helper()
	result, err := Run(a.t.Context(), a.task(name, uid))
	testkit.Must(a.t, err)
	return result
}

func (a allocation) stat(name string) (st unix.Stat_t) {
	a.t.Helper()
	testkit.Must(a.t, unix.Lstat(a.path(name), &st))
	return st
}

func (a allocation) wantOwner(id uint32, names ...string) {
	a.t.Helper()
	for _, name := range names {
		if st := a.stat(name); st.Uid != id || st.Gid != id {
			a.t.Errorf("%s belongs to %d:%d, want %d", name, st.Uid, st.Gid, id)
		}
	}
}

func TestRootsFilesBecomeTheTasksButNomadsOwnDoNot(t *testing.T) {
	a := newAllocation(t)
	jobs := []string{"web/local/app/bin/run", "web/app.conf", "web/secrets/password", "web/secrets/dir/consul_token", "web/local/vault_token"}
	nomads := []string{
		"web/secrets/consul_token", "web/secrets/si_token", "web/secrets/vault_token", "web/secrets/nomad_token", "web/secrets/nomad_vault.jwt",
		"web/secrets/envoy_bootstrap.json", "web/secrets/.nomad-mount", "web/private/vault_token", "side/local/file", "alloc/data/file", "alloc/logs/log",
	}
	for _, name := range append(jobs, nomads...) {
		a.put(name, 0, 0o600)
	}
	a.put("web/local/chosen", 1234, 0o600)
	a.put("web/local/setuid", 0, 0o4755)
	testkit.Must(t, unix.Mknod(a.path("web/local/device"), unix.S_IFCHR|0o600, int(unix.Mkdev(1, 3))))
	testkit.Must(t, unix.Mknod(a.path("web/secrets/other.sock"), unix.S_IFSOCK|0o600, 0))
	a.start("web", 80001)
	a.wantOwner(80001, append(jobs, "web/local/app", "web/local/app/bin")...)
	a.wantOwner(0, append(nomads, "web/local/device", "web/secrets/other.sock")...)
	a.wantOwner(1234, "web/local/chosen")
	if a.stat("web/local/setuid").Mode&unix.S_ISUID != 0 {
		t.Error("a file stayed setuid under its new owner")
	}
}

func TestRenamedTokenStaysRootsAtARestart(t *testing.T) {
	for name, first := range map[string]func(allocation){
		"started by this release":   func(a allocation) { a.start("web", 80001) },
		"started by an earlier one": func(a allocation) { testkit.Must(t, Adopt(a.task("web", 80001))) },
	} {
		t.Run(name, func(t *testing.T) {
			a := newAllocation(t)
			first(a)
			a.put("web/secrets/renamed", 0, 0o640)
			a.put("web/local/renamed", 0, 0o640)
			a.put("web/local/own", 80001, 0o600)
			a.start("web", 80001)
			a.wantOwner(0, "web/secrets/renamed", "web/local/renamed")

			// A reboot empties secrets/, and Nomad renders its templates again.
			rebooted := a.task("web", 80001)
			rebooted.BootID = "another"
			testkit.Must(t, os.Remove(a.path("web/secrets/renamed")))
			a.put("web/secrets/template", 0, 0o600)
			_, err := Run(t.Context(), rebooted)
			testkit.Must(t, err)
			a.wantOwner(80001, "web/secrets/template")
			a.wantOwner(0, "web/local/renamed")

			a = a.next()
			a.start("web", 80002)
			a.wantOwner(80002, "web/local/own")
		})
	}
}

func TestEachTaskGetsOnlyItsOwnFilesFromAStickyDisk(t *testing.T) {
	for name, webs := range map[string]uint32{"new numbers": 80003, "its own number again": 80001, "the sibling's old number": 80002} {
		t.Run(name, func(t *testing.T) {
			a := newAllocation(t)
			a.start("web", 80001)
			a.start("side", 80002)
			for id, task := range map[int]string{80001: "web", 80002: "side"} {
				a.put(task+"/local/file", id, 0o600)
				a.put("alloc/data/"+task+"/", id, 0o700)
				a.put("alloc/data/"+task+"/file", id, 0o600)
			}
			a.put("alloc/data/strangers", 999, 0o600)

			a = a.next()
			a.start("web", webs)
			if st := a.stat("alloc/data/side/file"); st.Uid == webs || st.Gid == webs {
				t.Error("a task has its sibling's file")
			}
			a.start("side", 80004)
			a.wantOwner(webs, "web/local/file", "alloc/data/web", "alloc/data/web/file")
			a.wantOwner(80004, "side/local/file", "alloc/data/side", "alloc/data/side/file")
			a.wantOwner(999, "alloc/data/strangers")
			if owners, err := markedOwners(a.dir, "side"); fmt.Sprint(owners, err) != "[80004] <nil>" {
				t.Errorf("the markers name %v (%v), want the present user alone", owners, err)
			}
		})
	}
}

func TestLinksAndMountsLeadNowhere(t *testing.T) {
	a := newAllocation(t)
	a.start("web", 80001)
	outside := []string{"../outside/roots", "../outside/own", "../outside/dir/own", "../outside/mounted/own"}
	for _, name := range outside {
		a.put(name, 80001, 0o666)
	}
	a.put(outside[0], 0, 0o600)
	a.put("web/local/inner", 80001, 0o600)
	for _, dir := range []string{"web/local/", "alloc/data/"} {
		testkit.Must(t, os.Link(a.path(outside[0]), a.path(dir+"hard-roots")))
		testkit.Must(t, os.Link(a.path(outside[1]), a.path(dir+"hard-own")))
		testkit.Must(t, os.Link(a.path("web/local/inner"), a.path(dir+"hard-inner")))
		for name, target := range map[string]string{"to-dir": "../outside/dir", "to-file": outside[2]} {
			testkit.Must(t, os.Symlink(a.path(target), a.path(dir+name)))
			testkit.Must(t, os.Lchown(a.path(dir+name), 80001, 80001))
		}
	}
	a = a.next()
	a.put("web/local/point/", 80001, 0o755)
	testkit.Must(t, unix.Mount(a.path("../outside/mounted"), a.path("web/local/point"), "", unix.MS_BIND, ""))
	defer func() { testkit.Must(t, unix.Unmount(a.path("web/local/point"), unix.MNT_DETACH)) }()

	a.start("web", 80002)
	a.wantOwner(0, outside[0], "../outside/dir", "../outside/mounted")
	a.wantOwner(80001, outside[1:]...)
	a.wantOwner(80002, "web/local/inner", "web/local/to-dir", "alloc/data/to-file")
}

func TestRenamesDuringTheWalkChangeNothingOutside(t *testing.T) {
	a := newAllocation(t)
	a.put("../outside/file", 80001, 0o600)
	for range 100 {
		testkit.Must(t, mark(a.dir, "web", 80001))
		testkit.Must(t, os.RemoveAll(a.path(startsDir)))
		a.put("alloc/data/dir/file", 80001, 0o600)
		_ = os.Symlink(a.path("../outside"), a.path("alloc/data/link"))
		ctx, stop := context.WithCancel(t.Context())
		var wg sync.WaitGroup
		wg.Go(func() {
			dir, link, hard := a.path("alloc/data/dir"), a.path("alloc/data/link"), a.path("alloc/data/hard")
			for ctx.Err() == nil {
				_ = unix.Renameat2(unix.AT_FDCWD, dir, unix.AT_FDCWD, link, unix.RENAME_EXCHANGE)
				_ = os.Link(a.path("../outside/file"), hard)
				_ = os.Rename(hard, hard+"2")
				_ = unix.Renameat2(unix.AT_FDCWD, dir, unix.AT_FDCWD, link, unix.RENAME_EXCHANGE)
				_ = os.Remove(hard + "2")
			}
		})
		_, err := Run(t.Context(), a.task("web", 80002))
		stop()
		wg.Wait()
		testkit.Must(t, err)
	}
	a.wantOwner(80001, "../outside/file")
}

func TestForgedMarkerIsNotBelieved(t *testing.T) {
	marker, siblings := "web/local/"+markerName(80002), "side/local/"+markerName(80002)
	for name, forge := range map[string]func(allocation){
		"the task's own file": func(a allocation) { a.put(marker, 80001, 0o444) },
		"the sibling's file":  func(a allocation) { a.put(marker, 80002, 0o444) },
		"root's file":         func(a allocation) { a.put(marker, 0, 0o444) },
		"the task's own marker": func(a allocation) {
			testkit.Must(t, mark(a.dir, "web", 80001))
			testkit.Must(t, os.Rename(a.path("web/local/"+markerName(80001)), a.path(marker)))
		},
		"a link to the real one": func(a allocation) { testkit.Must(t, os.Symlink(a.path(siblings), a.path(marker))) },
		"a hard link to it":      func(a allocation) { testkit.Must(t, os.Link(a.path(siblings), a.path(marker))) },
	} {
		t.Run(name, func(t *testing.T) {
			a := newAllocation(t)
			a.start("side", 80002)
			a.put("alloc/data/siblings", 80002, 0o600)
			forge(a)
			a.start("web", 80003)
			a.wantOwner(80002, "alloc/data/siblings")
		})
	}
}

func TestMarkerIsFoundAmongManyFiles(t *testing.T) {
	a := newAllocation(t)
	for i := range 5000 {
		testkit.Must(t, unix.Mknod(a.path(fmt.Sprint("web/local/", i)), unix.S_IFREG, 0))
	}
	for uid := uint32(80001); uid < 80005; uid++ {
		a.start("web", uid)
		a.wantOwner(uid, "web/local/0", "web/local/4999")
		a = a.next()
	}
}

// cutShort ends after so many looks at it.
type cutShort struct {
	context.Context
	looks int
}

func (c *cutShort) Err() error {
	if c.looks--; c.looks < 0 {
		return context.Canceled
	}
	return nil
}

func TestWalkThatIsCutShortAnywhereIsFinishedByTheNextStart(t *testing.T) {
	for looks, finished := 0, false; !finished; looks++ {
		for _, replaced := range []bool{false, true} {
			a := newAllocation(t)
			a.start("web", 80001)
			files := []string{"alloc/data/a/file", "alloc/data/b/file", "web/local/a/file", "web/local/b/file"}
			for _, name := range files {
				a.put(name, 80001, 0o600)
			}
			a = a.next()
			a.put("web/secrets/template", 0, 0o600)
			_, err := Run(&cutShort{t.Context(), looks}, a.task("web", 80002))
			finished = err == nil
			uid := uint32(80002)
			if replaced {
				a, uid = a.next(), 80003
			} else {
				files = append(files, "web/secrets/template")
			}
			a.start("web", uid)
			a.wantOwner(uid, files...)
		}
	}
}

func TestTreeThatIsTooDeepIsReported(t *testing.T) {
	a := newAllocation(t)
	deepest := "web/local" + strings.Repeat("/d", taskfs.MaxWalkDepth-1)
	a.put(deepest+"/file", 0, 0o600)
	if got := a.start("web", 80001); got.TooDeep != 1 {
		t.Errorf("got %+v, want one directory left", got)
	}
	a.wantOwner(80001, deepest)
}

func (a allocation) share() bool {
	shared, err := Share(a.t.Context(), a.task("web", 0).Task)
	testkit.Must(a.t, err)
	return shared
}

func (a allocation) wantShared(mode uint32, names ...string) {
	a.t.Helper()
	for _, name := range names {
		if st := a.stat(name); st.Gid != account.SharedGroup(a.id) || st.Mode&^unix.S_IFMT != mode {
			a.t.Errorf("%s has the group %d and the mode %o, want the allocation's and %o", name, st.Gid, st.Mode&^unix.S_IFMT, mode)
		}
	}
}

func TestAllocIsSharedOnlyWithinItsAllocation(t *testing.T) {
	a := newAllocation(t)
	if a.share() || a.stat("alloc").Gid != 65534 {
		t.Error("an allocation with no dynamic user was changed")
	}
	a.start("web", 80001)
	// As made while Nomad had reset alloc/.
	a.put("alloc/dir/", 80001, 0o775)
	a.put("alloc/dir/file", 80001, 0o664)
	a.put("alloc/private", 80001, 0o660)
	a.put("alloc/strangers", 999, 0o664)
	a.share()
	a.wantShared(0o2777, "alloc", "alloc/data", "alloc/tmp")
	a.wantShared(0o2775, "alloc/dir")
	a.wantShared(0o664, "alloc/dir/file")
	a.wantOwner(80001, "alloc/private")
	a.wantOwner(999, "alloc/strangers")

	// A migration leaves a directory with this mode.
	for name, mode := range map[string]uint32{"migrated": 0o755, "closed": 0o700} {
		a.put("alloc/data/"+name+"/", 80001, mode)
		testkit.Must(t, os.Chown(a.path("alloc/data/"+name), 80001, int(account.SharedGroup(a.id))))
	}
	a = a.next()
	a.start("web", 80002)
	a.wantShared(0o2775, "alloc/data/migrated")
	a.wantShared(0o2700, "alloc/data/closed")
}

// BenchmarkStickyDisk gives the cost of each file, which should not grow with their number.
func BenchmarkStickyDisk(b *testing.B) {
	for _, files := range []int{10_000, 100_000} {
		b.Run(strconv.Itoa(files), func(b *testing.B) {
			a, uid := newAllocation(b), uint32(80001)
			a.start("web", uid)
			for i := range files {
				a.put(fmt.Sprintf("alloc/data/%d/%d", i/1000, i), int(uid), 0o600)
			}
			for b.Loop() {
				testkit.Must(b, os.RemoveAll(a.path(startsDir)))
				uid++
				a.start("web", uid)
			}
			a.wantOwner(uid, "alloc/data/0/0")
			b.ReportMetric(float64(b.Elapsed().Microseconds())/float64(b.N*files), "µs/file")
		})
	}
}
