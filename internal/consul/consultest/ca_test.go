package consultest

import (
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

func TestCrossSigningReachesOnlyThePreviousRootForSevenDays(t *testing.T) {
	ca := NewCA(t)
	ca.SetLeafTTL(30 * 24 * time.Hour)
	first := ca.Roots()
	ca.Rotate(true)
	ca.RotateIntermediate()
	bundle := ca.Bundle("web")
	if !bundle.TrustedBy(first, time.Now()) {
		t.Error("a cross-signed chain fails against the previous root")
	}
	if bundle.TrustedBy(first, time.Now().Add(crossSignedTTL)) {
		t.Error("the cross-signed certificate outlives seven days")
	}
	ca.Rotate(true)
	if ca.Bundle("web").TrustedBy(first, time.Now()) {
		t.Error("a chain verifies against the root of two rotations ago")
	}
	before := ca.Roots()
	ca.Rotate(false)
	if ca.Bundle("web").TrustedBy(before, time.Now()) {
		t.Error("a chain that was not cross-signed verifies against the old roots")
	}
}

func TestNewIntermediateChangesOnlyTheSigningKey(t *testing.T) {
	ca := NewCA(t)
	old := ca.Bundle("web")
	ca.RotateIntermediate()
	if !ca.Roots().Active().Equal(old.Roots().Active()) {
		t.Error("the root changed")
	}
	reopened, err := identity.Assemble(old.Leaf(), ca.Roots())
	if err != nil {
		t.Fatal(err)
	}
	if reopened.FromActiveKey() || !ca.Bundle("web").FromActiveKey() {
		t.Error("want only the new leaf to be from the active key")
	}
}

func TestRestoreReusesSerials(t *testing.T) {
	ca := NewCA(t)
	snapshot, roots := ca.Snapshot(), ca.Roots()
	before := ca.Bundle("web")
	ca.Rotate(true)
	ca.Restore(snapshot)
	if after := ca.Bundle("web"); after.Serial() != before.Serial() || !after.Roots().Equal(roots) {
		t.Errorf("after a restore got %s, want serial %s under the saved roots", after, before.Serial())
	}
}
