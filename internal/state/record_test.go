package state

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/hashicorp/go-hclog"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func openRecord(t *testing.T, slot Slot) *Record {
	t.Helper()
	record, err := Open(slot, slot, hclog.NewNullLogger())
	testkit.Must(t, err)
	return record
}

// failOnce returns a slot whose status is newer than its record, and that record's file.
func failOnce(t *testing.T) (Slot, []byte) {
	slot := SlotFor(newStateDir(t), "a1", "web")
	record := openRecord(t, slot)
	testkit.Must(t, record.Begin(consultest.NewCA(t).Bundle("web"), day(4), nil))
	saved, err := os.ReadFile(slot.file())
	testkit.Must(t, err)
	record.AddFailure(Renewing, errors.New("no leader"), day(1), true)
	return slot, saved
}

func TestFailureIsSavedApartFromTheKey(t *testing.T) {
	slot, before := failOnce(t)
	if after, err := os.ReadFile(slot.file()); err != nil || !bytes.Equal(before, after) {
		t.Errorf("the file with the key was written again (%v)", err)
	}
	summary, err := slot.Summary()
	testkit.Must(t, err)
	for _, status := range []Status{summary.Status, openRecord(t, slot).Status()} {
		if !status.Failing || status.LastError != "no leader" || status.Renewals.Failed != 1 {
			t.Errorf("the status is %+v, want the failure", status)
		}
	}
}

func TestStatusFileThatIsStaleOrUnreadableIsIgnored(t *testing.T) {
	released, err := os.ReadFile("testdata/v1.json")
	testkit.Must(t, err)
	replace := func(name string, data []byte) func(Slot) error {
		return func(slot Slot) error { return os.WriteFile(filepath.Join(slot.dir, name), data, 0o600) }
	}
	for name, change := range map[string]func(Slot) error{
		"a rollback has written the record": replace(recordFile, released),
		"it is cut short":                   replace(statusFile, []byte(`{"version":1,"sta`)),
		"it is of a later version": func(slot Slot) error {
			data, err := os.ReadFile(filepath.Join(slot.dir, statusFile))
			return errors.Join(err, replace(statusFile, bytes.Replace(data, []byte(`"version":1`), []byte(`"version":2`), 1))(slot))
		},
	} {
		slot, _ := failOnce(t)
		testkit.Must(t, change(slot))
		if record := openRecord(t, slot); record.Current() == nil || record.Status().Renewals.Failed == 1 {
			t.Errorf("%s: the status is %+v, want the record's own", name, record.Status())
		}
	}
}
