package deliver

import (
	"crypto/x509"
	"slices"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

// Change says what differs between the bundle that a program has and the published one.
type Change struct{ Leaf, Roots bool }

// ChangeBetween takes nil for a program whose bundle is not known.
func ChangeBetween(loaded, published *identity.Bundle) Change {
	if loaded == nil {
		return Change{Leaf: true, Roots: true}
	}
	return Change{
		Leaf:  loaded.Leaf().Fingerprint() != published.Leaf().Fingerprint(),
		Roots: !slices.EqualFunc(loaded.Roots().Certificates(), published.Roots().Certificates(), (*x509.Certificate).Equal),
	}
}

// Mode chooses between a program's two modes. A change of both counts as one of the roots,
// unless that would leave a program which needs telling with its old leaf.
func (c Change) Mode(modes config.Modes) config.ChangeMode {
	if c.Roots && (!c.Leaf || modes.Roots != config.ChangeNoop) {
		return modes.Roots
	}
	return modes.Leaf
}

// Method is how and when a program is told of a change.
type Method struct {
	Mode config.ChangeMode
	// Splay is the longest delay.
	Splay time.Duration
	// Stagger, unless it is 0, cuts the clock into cycles of Splay and those into slots of
	// this length. The reload then begins at the start of Slot, and not at random.
	Stagger time.Duration
	Slot    int
}

// MethodFor returns the method for a mode, of a task or of one of its siblings.
func MethodFor(task config.Task, mode config.ChangeMode) Method {
	method := Method{Mode: mode, Splay: task.SplayFor(mode)}
	if mode == config.ChangeRestart && task.StaggerSlot != nil {
		method.Stagger, method.Slot = task.Stagger, *task.StaggerSlot
	}
	return method
}

// maxLateness is how long after the start of its slot a restart may still begin.
const maxLateness = 2 * time.Second

// Turn returns the first time from t on at which a reload may begin. Cycles count from
// the Unix epoch, so that nodes agree on them with no message.
func (m Method) Turn(t time.Time) time.Time {
	if m.Stagger == 0 {
		return t
	}
	late := (time.Duration(t.UnixNano())%m.Splay - time.Duration(m.Slot)*m.Stagger + m.Splay) % m.Splay
	if late <= min(m.Stagger/4, maxLateness) {
		return t
	}
	return t.Add(m.Splay - late)
}
