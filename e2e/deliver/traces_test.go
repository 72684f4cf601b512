package deliver_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func mountsUnder(t *testing.T, dir string) []*procfs.MountInfo {
	t.Helper()
	mounts, err := procfs.GetMounts()
	testkit.Must(t, err)
	return slices.DeleteFunc(mounts, func(m *procfs.MountInfo) bool { return !strings.HasPrefix(m.MountPoint+"/", dir+"/") })
}

// wantOurMount tells our mount from Nomad's by its options.
func wantOurMount(t *testing.T, task *cluster.Task) {
	t.Helper()
	wantOurMountOf(t, task, "1024k")
}

func wantOurMountOf(t *testing.T, task *cluster.Task, size string) {
	t.Helper()
	mounts := mountsUnder(t, task.Path("secrets"))
	if len(mounts) != 1 {
		t.Fatalf("secrets/ of task %s has %d mounts, want 1", task.Name, len(mounts))
	}
	mount := mounts[0]
	if mount.FSType != "tmpfs" || mount.SuperOptions["size"] != size {
		t.Errorf("secrets/ of task %s is %s of size %s, want tmpfs of %s", task.Name, mount.FSType, mount.SuperOptions["size"], size)
	}
	for _, option := range []string{"noexec", "nosuid", "nodev"} {
		if _, ok := mount.Options[option]; !ok {
			t.Errorf("secrets/ of task %s lacks %s: %v", task.Name, option, mount.Options)
		}
	}
}

// keyText is a line of the task's key, which other files cannot hold by chance.
func keyText(t *testing.T, task *cluster.Task) []byte {
	t.Helper()
	return []byte(strings.Split(task.ReadFile(t, "secrets/tls/key.pem"), "\n")[2])
}

// withoutMounts shows the allocation's directory with every mount lifted off.
func withoutMounts(t *testing.T, task *cluster.Task) fs.FS {
	t.Helper()
	bare, err := unix.OpenTree(unix.AT_FDCWD, task.AllocDir, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	testkit.Must(t, err)
	t.Cleanup(func() { testkit.Must(t, unix.Close(bare)) })
	return os.DirFS(fmt.Sprintf("/proc/self/fd/%d", bare))
}

func wantNothingBeneathMount(t *testing.T, task *cluster.Task) {
	t.Helper()
	if beneath, err := fs.ReadDir(withoutMounts(t, task), task.Name+"/secrets"); err != nil || len(beneath) > 0 {
		t.Errorf("beneath the mount of task %s lie %v (%v), want nothing", task.Name, beneath, err)
	}
}

func wantNoKeyOnDisk(t *testing.T, task *cluster.Task) {
	t.Helper()
	key, disk := keyText(t, task), withoutMounts(t, task)
	testkit.Must(t, fs.WalkDir(disk, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return err
		}
		content, err := fs.ReadFile(disk, name)
		if bytes.Contains(content, key) {
			t.Errorf("%s holds the key, on disk", name)
		}
		return err
	}))
}

// wantKeyHiddenFromAPI reads everything that nomad alloc fs offers.
func wantKeyHiddenFromAPI(t *testing.T, c *cluster.Cluster, task *cluster.Task) {
	t.Helper()
	files, alloc, key := c.Nomad.AllocFS(), task.Alloc(t), keyText(t, task)
	read := func(name string) ([]byte, error) {
		body, err := files.Cat(alloc, name, nil)
		if err != nil {
			return nil, err
		}
		defer body.Close()
		return io.ReadAll(body)
	}
	// Some releases send the refusal as the file's content.
	if content, err := read(task.Name + "/secrets/tls/key.pem"); !strings.Contains(fmt.Sprint(string(content), err), "prohibited") {
		t.Errorf("the API read %d bytes of key.pem (%v), want a refusal", len(content), err)
	}

	readable := 0
	for dirs := []string{"/"}; len(dirs) > 0; dirs = dirs[1:] {
		entries, _, err := files.List(alloc, dirs[0], nil)
		testkit.Must(t, err)
		for _, entry := range entries {
			name := path.Join(dirs[0], entry.Name)
			switch {
			case entry.IsDir:
				dirs = append(dirs, name)
			case strings.ContainsAny(entry.FileMode[:1], "-L") && entry.Size < 1<<20:
				content, err := read(name)
				if err == nil {
					readable++
				}
				if bytes.Contains(content, key) {
					t.Errorf("the API read the key from %s", name)
				}
			}
		}
	}
	if readable == 0 {
		t.Error("the API read no file at all, so this proves nothing")
	}
}

// collect stops the job and has Nomad collect it, and waits until nothing of
// the allocation is left.
func collect(t *testing.T, c *cluster.Cluster, job *cluster.Job, task *cluster.Task) {
	t.Helper()
	alloc := task.Alloc(t)
	if records := recordsOf(t, task); len(records) == 0 {
		t.Fatal("found no record of a running task, so its absence would prove nothing")
	}
	job.Stop(t)
	cluster.Eventually(t, "the allocation to leave nothing", func() error {
		collectErr := c.Nomad.Allocations().GC(alloc, nil) // refused until the client has caught up, and once it is done
		if _, err := os.Stat(task.AllocDir); err == nil {
			return errors.Join(errors.New("its directory is there"), collectErr)
		}
		if mounts, records := mountsUnder(t, task.AllocDir), recordsOf(t, task); len(mounts)+len(records) > 0 {
			return fmt.Errorf("%d mounts and the records %v remain", len(mounts), records)
		}
		return nil
	})
}

func recordsOf(t *testing.T, task *cluster.Task) (found []string) {
	t.Helper()
	// Other tests' records come and go during the walk.
	testkit.Must(t, filepath.WalkDir(task.Client.StateDir, func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			if content, _ := os.ReadFile(name); bytes.Contains(content, []byte(task.AllocID)) {
				found = append(found, name)
			}
		}
		return nil
	}))
	return found
}
