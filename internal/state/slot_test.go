package state

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func day(n int) time.Time { return time.Date(2026, 1, n, 0, 0, 0, 0, time.UTC) }

var fullStatus = Status{
	Namespace: "default", JobID: "shop", Group: "front", Task: "web", AllocID: "a1",
	Service: "web", Issuer: config.IssuerServers, SPIFFEID: "spiffe://d.consul/ns/default/dc/dc1/svc/web",
	DNSNames: []string{"web.service.consul"}, IPAddresses: []netip.Addr{netip.MustParseAddr("10.0.0.1")},
	Serial: "03:2a", SignedBy: "Consul CA 7",
	NotAfter: day(6), NotifiedNotAfter: day(5), NextRenewal: day(4), LastRenewal: day(3), LastReload: day(2),
	LastError: "no leader", LastErrorAt: day(1), Failing: true, Stopped: true,
	Renewals: Counts{OK: 1, Failed: 2}, Reloads: Counts{OK: 3, Failed: 4},
}

func fullRecord(t *testing.T) *Contents {
	ca := consultest.NewCA(t)
	loaded := ca.Bundle("web")
	ca.Rotate(true)
	current := ca.Bundle("web")
	return &Contents{
		Summary: Summary{Version: formatVersion, Status: fullStatus, AllocDir: "/data/alloc/a1"}, Tokens: Tokens{"consul-secret", "nomad-secret"},
		Current: current, Notified: map[string]*identity.Bundle{"web": current, "db": loaded},
	}
}

var comparison = cmp.Options{
	cmpopts.EquateComparable(netip.Addr{}),
	cmp.Comparer(func(a, b *identity.Bundle) bool {
		return a.Fingerprint() == b.Fingerprint() && string(a.KeyPEM()) == string(b.KeyPEM()) && cmp.Equal(a.Roots().List(), b.Roots().List())
	}),
}

func newStateDir(t *testing.T) string { return filepath.Join(t.TempDir(), "state") }

func save(t *testing.T, slot Slot, record *Contents) {
	t.Helper()
	if err := slot.Save(record); err != nil {
		t.Fatal(err)
	}
}

func TestRecordComesBackWholeAndStaysPrivate(t *testing.T) {
	slot, want := SlotFor(newStateDir(t), "a1", "../../web"), fullRecord(t)
	save(t, slot, want)
	got, err := slot.Load()
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(want, got, comparison); diff != "" {
		t.Error(diff)
	}
	if info, err := os.Stat(slot.file()); err != nil || info.Mode() != 0o600 {
		t.Errorf("the record's file: %v, %v; want mode 0600", info, err)
	}
	if text := fmt.Sprintf("%v %+v", got, got.Current); strings.Contains(text, "secret") || len(text) > 200 {
		t.Errorf("formatting a record shows too much: %s", text)
	}
}

// The fixture is what the first release wrote. Its keys belong to a throw-away CA.
func TestVersion1RecordOpensWhole(t *testing.T) {
	data, err := os.ReadFile("testdata/v1.json")
	if err != nil {
		t.Fatal(err)
	}
	got, err := decode(data)
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(fullRecord(t), got, comparison, cmpopts.IgnoreFields(Contents{}, "Current", "Notified")); diff != "" {
		t.Error(diff)
	}
	signed := got.Current.Certificate().NotBefore.Add(time.Hour)
	if err := got.Current.ValidAt(signed); err != nil || !got.Current.FromActiveKey() {
		t.Errorf("the current bundle: %v", err)
	}
	if got.Notified["web"] != got.Current || !got.Current.Roots().BridgedFrom(got.Notified["db"].Roots(), signed) {
		t.Errorf("loaded sets %v, want the current one and that of the root before", got.Notified)
	}
	if slot := SlotFor("/s", "a1", "web"); slot.RunDir("a1/web/1") != "/s/tasks/df8592345d1f5d3b97894db541513dd0/run-2ac52b97" {
		t.Errorf("a shim of the first release is no longer looked for where it is, but in %s", slot.RunDir("a1/web/1"))
	}
}

func TestListNamesWhatItCannotReadAndReturnsTheRest(t *testing.T) {
	stateDir := newStateDir(t)
	if statuses, err := List(stateDir); len(statuses) > 0 || err != nil {
		t.Errorf("before any record, List = %v, %v", statuses, err)
	}
	for task, content := range map[string]string{"good": "", "cut": `{"version":1,"consul_token":"secr`, "future": `{"version":2}`} {
		slot := SlotFor(stateDir, "a1", task)
		save(t, slot, fullRecord(t))
		if content == "" {
			continue
		}
		if err := os.WriteFile(slot.file(), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := slot.Load(); err == nil || strings.Contains(err.Error(), "secr") {
			t.Errorf("loading the %s record gave %v", task, err)
		}
	}
	summaries, err := List(stateDir)
	if len(summaries) != 1 {
		t.Fatalf("List returned %d records, want the good one", len(summaries))
	}
	if diff := cmp.Diff(fullStatus, summaries[0].Status, comparison); diff != "" {
		t.Error(diff)
	}
	if err == nil || !strings.Contains(err.Error(), "format version 2") || !strings.Contains(err.Error(), "unexpected end") {
		t.Errorf("List's error = %v, want both faults", err)
	}
}

func TestUnsafeStateDirIsRefused(t *testing.T) {
	private := newStateDir(t)
	base := filepath.Dir(private)
	err := errors.Join(MakeDir(private), os.Symlink(private, base+"/link"), os.WriteFile(base+"/file", nil, 0o700),
		os.Mkdir(base+"/open", 0o700), os.Chmod(base+"/open", 0o750))
	if err != nil {
		t.Fatal(err)
	}
	for name, advice := range map[string]string{"link": "symbolic link", "link/": "symbolic link", "file": "not a directory", "open": "chmod 0700"} {
		if err := SlotFor(base+"/"+name, "a1", "web").Save(&Contents{}); err == nil || !strings.Contains(err.Error(), advice) {
			t.Errorf("saving in %s gave %v, want %q", name, err, advice)
		}
	}
	if err := CheckDir(private, os.Geteuid()+1); err == nil || !strings.Contains(err.Error(), "belongs to uid") {
		t.Errorf("another user's directory gave %v", err)
	}
	if err := CheckDir(base+"/missing", 0); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing directory gave %v", err)
	}
}

func TestAllocationOfADamagedRecordIsStillKnown(t *testing.T) {
	stateDir, record := newStateDir(t), fullRecord(t)
	ours, firstRelease := SlotFor(stateDir, "a1", "ours"), SlotFor(stateDir, "a1", "first")
	save(t, ours, record)
	save(t, firstRelease, record)
	testkit.Must(t, os.Remove(filepath.Join(firstRelease.dir, allocLink)))
	_, err := firstRelease.AllocDir() // as a sweep does after an upgrade
	testkit.Must(t, err)

	for _, slot := range []Slot{ours, firstRelease} {
		testkit.Must(t, os.Truncate(slot.file(), 0))
		if got, err := slot.AllocDir(); got != record.AllocDir || err != nil {
			t.Errorf("AllocDir = %q, %v; want %q", got, err, record.AllocDir)
		}
	}
}

func TestRemovingASlotLeavesItsAllocationAlone(t *testing.T) {
	slot, kept := SlotFor(newStateDir(t), "a1", "web"), filepath.Join(t.TempDir(), "kept")
	testkit.Must(t, os.WriteFile(kept, nil, 0o600))
	save(t, slot, &Contents{Summary: Summary{AllocDir: filepath.Dir(kept)}})
	save(t, slot, &Contents{Summary: Summary{AllocDir: "/moved"}})
	save(t, slot, &Contents{Summary: Summary{AllocDir: filepath.Dir(kept)}})
	testkit.Must(t, slot.Remove())
	if _, err := os.Stat(kept); err != nil {
		t.Error(err)
	}
}

func TestProbeWritesAndLeavesNothing(t *testing.T) {
	stateDir := newStateDir(t)
	testkit.Must(t, Probe(stateDir))
	if left, err := os.ReadDir(stateDir); len(left) > 0 || err != nil {
		t.Errorf("state_dir holds %v (%v)", left, err)
	}
	testkit.Must(t, os.WriteFile(filepath.Join(stateDir, tasksDir), nil, 0o600))
	if err := Probe(stateDir); err == nil || !strings.Contains(err.Error(), "not a directory") {
		t.Errorf("with a file in the place of the records, Probe gave %v", err)
	}
}
