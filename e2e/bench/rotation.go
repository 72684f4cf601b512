package main

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const (
	rotationTasks = 5
	rotationLimit = 3 * time.Minute
)

// rotation has every contender's tasks go through the same changes of CA.
func (b *bench) rotation(t cluster.TB) {
	renewal := measure{"CA rotation to new pair on disk", "s", []goal{{[]contender{leafServers}, tunedTemplate.name, 0.05}}}
	contenders := []contender{leafAgent, leafServers, threeTemplates, tunedTemplate}
	a := b.arenaFor(t, contenders...)
	var pairs []*pairWatch
	for _, c := range contenders {
		for _, task := range a.launch(t, c, rotationTasks).tasks {
			pairs = append(pairs, watchPair(t, c, task))
		}
	}
	for range b.rounds {
		time.Sleep(settle)
		var group errgroup.Group
		for _, pair := range pairs {
			group.Go(pair.awaitChange)
		}
		began := time.Now()
		a.RotateCA(t)
		testkit.Must(t, group.Wait())
		for _, pair := range pairs {
			b.report.add(t, renewal, pair.owner.name, pair.changed.Sub(began).Seconds())
		}
	}
}

// pairWatch follows one task's certificate and key with inotify, since polling
// would be coarser than what it measures.
type pairWatch struct {
	owner             contender
	certPath, keyPath string
	events            *os.File

	leaf    *x509.Certificate
	changed time.Time
}

func watchPair(t cluster.TB, c contender, task *cluster.Task) *pairWatch {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	testkit.Must(t, err)
	w := &pairWatch{
		owner: c, certPath: task.Path("secrets/" + c.certFile), keyPath: task.Path("secrets/" + c.keyFile),
		events: os.NewFile(uintptr(fd), "inotify"),
	}
	t.Cleanup(func() { w.events.Close() })
	_, err = unix.InotifyAddWatch(fd, filepath.Dir(w.certPath), unix.IN_MOVED_TO)
	testkit.Must(t, err)
	pair, err := tls.LoadX509KeyPair(w.certPath, w.keyPath)
	testkit.Must(t, err)
	w.leaf = pair.Leaf
	return w
}

// awaitChange returns once the files hold another certificate and its key.
func (w *pairWatch) awaitChange() error {
	if err := w.events.SetReadDeadline(time.Now().Add(rotationLimit)); err != nil {
		return err
	}
	for buffer := make([]byte, 4096); ; {
		if _, err := w.events.Read(buffer); err != nil {
			return fmt.Errorf("%s: wait for a new %s: %w", w.owner.name, w.certPath, err)
		}
		now := time.Now()
		if pair, err := tls.LoadX509KeyPair(w.certPath, w.keyPath); err == nil && !pair.Leaf.Equal(w.leaf) {
			w.leaf, w.changed = pair.Leaf, now
			return nil
		}
	}
}
