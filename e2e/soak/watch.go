package main

import (
	"bytes"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/soak/journal"
)

// watch is what the checker knows of one peer.
type watch struct {
	*peer
	journalPath string
	journalRead int64

	onDisk bundle
	// damaged is set while the files are not a whole bundle, so that it counts once.
	damaged bool
	starts  int
	loaded  string
	// serials gives the leaf of each bundle that has been on disk, by its digest.
	serials map[string]string
	// owedSince is when the files came to differ from what the peer has loaded.
	owedSince time.Time
	// leafOwed is set once they differ in more than the roots.
	leafOwed bool
	heard    time.Time
	// seconds counts its Alive entries.
	seconds int64
}

func (c *checker) look(w *watch) {
	c.lookAtFiles(w)
	for _, entry := range w.newEntries() {
		c.hear(w, entry)
	}
	now := time.Now()
	c.lookAtReload(w, now)
	if now.Sub(w.heard) > silence {
		c.countLocked(taskStopped, w.name, "it has been silent since %s", w.heard.Format(time.TimeOnly))
		w.heard = now
	}
}

// lookAtReload lets a reload for new roots alone wait while Consul is away, since
// the driver holds it for the leaf that follows, so as to reload once.
func (c *checker) lookAtReload(w *watch, now time.Time) {
	// Consul's agent may hand out one more leaf under the old root, which waits in the same way.
	passing := c.leafDelay > 0 && !slices.Contains(w.onDisk.signers, c.activeKey)
	leafOwed, excuse, allowed := w.serials[w.loaded] != w.onDisk.serial && !passing, consulAway, grace+c.leafDelay
	if leafOwed {
		excuse, allowed = driverAway, grace
	}
	switch {
	case w.loaded == w.onDisk.digest:
		w.owedSince = time.Time{}
	case w.owedSince.IsZero(), leafOwed && !w.leafOwed:
		w.owedSince = now
	case c.outages.longestCalm(w.node, excuse, w.owedSince, now) > allowed:
		c.countLocked(reloadOwed, w.name, "its files changed at %s", w.owedSince.Format(time.TimeOnly))
		w.owedSince = now
	}
	w.leafOwed = leafOwed
}

func (c *checker) lookAtFiles(w *watch) {
	found, err := readSet(w.task.Path("secrets/tls"), w.onDisk)
	if err == nil {
		err = found.mayFollow(w.onDisk)
	}
	if err != nil && !w.damaged {
		c.countLocked(badBundle, w.name, "%v", err)
	}
	if w.damaged = err != nil; w.damaged || found.digest == w.onDisk.digest {
		return
	}
	if w.onDisk.digest != "" {
		c.sets++
	}
	w.onDisk, w.serials[found.digest] = found, found.serial
}

// lookAtVolume reads from the host what the peer has written before each Alive entry.
func (c *checker) lookAtVolume(w *watch) {
	if w.mode != volumeMode {
		return
	}
	if written, err := os.ReadFile(filepath.Join(w.node.volume, w.task.AllocID)); int64(len(written)) < w.seconds {
		c.countLocked(lostWrite, w.name, "its volume has %d of %d bytes: %v", len(written), w.seconds, err)
	}
}

// newEntries returns the whole lines that the journal has gained. One that
// cannot be read shows as the peer's silence.
func (w *watch) newEntries() (entries []journal.Entry) {
	file, err := os.Open(w.journalPath)
	if err != nil {
		return nil
	}
	defer file.Close()
	text, _ := io.ReadAll(io.NewSectionReader(file, w.journalRead, 1<<20))
	text = text[:bytes.LastIndexByte(text, '\n')+1]
	w.journalRead += int64(len(text))
	for line := range bytes.Lines(text) {
		var entry journal.Entry
		if json.Unmarshal(line, &entry) == nil {
			entries = append(entries, entry)
		}
	}
	return entries
}

func (c *checker) hear(w *watch, entry journal.Entry) {
	w.heard = entry.At
	switch entry.Kind {
	case journal.Started:
		if entry.Problem != "" {
			c.countLocked(badStart, w.name, "%s", entry.Problem)
		}
		if w.starts++; w.starts > 1 && w.mode != restartMode && w.mode != volumeMode {
			c.countLocked(taskStopped, w.name, "its process started again")
		}
		fallthrough
	case journal.Loaded:
		if entry.Set != "" && entry.Set != w.loaded {
			w.loaded, w.owedSince = entry.Set, time.Time{}
		}
	case journal.Alive:
		if c.handshakes += entry.Handshakes; entry.Problem != "" {
			c.countLocked(lostWrite, w.name, "%s", entry.Problem)
		}
		w.seconds++
	case journal.Rejected:
		switch {
		case c.renewalWasPossible(w, entry):
			c.countLocked(badHandshake, w.name, "it rejected a peer: %s", entry.Problem)
		case entry.ExpiredOn != "":
			c.excusedExpiries++
		default:
			c.excusedRoots++
		}
	}
}

// renewalWasPossible judges the node that a rejection points to: the other side's
// if its leaf had expired, and otherwise this one, whose roots must be behind.
// Each root is cross-signed by the one before, so no peer needs the newest, and
// every peer needs the one before it.
func (c *checker) renewalWasPossible(w *watch, rejection journal.Entry) bool {
	behind, since := w.node, c.rotations.beforeLast(rejection.At)
	if rejection.ExpiredOn != "" {
		since = rejection.At.Add(-renewalMargin)
	}
	if i := slices.IndexFunc(c.watches, func(other *watch) bool { return other.node.host.IP == rejection.ExpiredOn }); i >= 0 {
		behind = c.watches[i].node
	}
	return c.outages.longestCalm(behind, consulAway, since, rejection.At) >= grace+c.leafDelay
}
