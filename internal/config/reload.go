package config

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"
)

// ChangeMode is how a program is reloaded when its files change.
type ChangeMode string

// The values of the change_mode keys.
const (
	ChangeRestart ChangeMode = "restart"
	ChangeSignal  ChangeMode = "signal"
	ChangeScript  ChangeMode = "script"
	ChangeNoop    ChangeMode = "noop"
)

const defaultRestartSplay = 5 * time.Minute

// SplayFor returns the longest random delay before a reload of the given kind.
func (t Task) SplayFor(mode ChangeMode) time.Duration {
	switch {
	case t.Splay != nil:
		return *t.Splay
	case mode == ChangeRestart:
		return defaultRestartSplay
	default:
		return 0
	}
}

// Script is the change_script block.
type Script struct {
	Command string        `json:"command"`
	Args    []string      `json:"args,omitempty"`
	Timeout time.Duration `json:"timeout"`
}

// Modes are a program's change_mode and roots_change_mode.
type Modes struct{ Leaf, Roots ChangeMode }

// Modes returns those of the task's own program.
func (t Task) Modes() Modes { return Modes{t.ChangeMode, cmp.Or(t.RootsChangeMode, t.ChangeMode)} }

// Modes returns those of the sibling.
func (d Deliver) Modes() Modes { return Modes{d.ChangeMode, cmp.Or(d.RootsChangeMode, d.ChangeMode)} }

// Has reports whether either is mode.
func (m Modes) Has(mode ChangeMode) bool { return m.Leaf == mode || m.Roots == mode }

// Reloads reports whether any change leads to a reload.
func (m Modes) Reloads() bool { return m.Leaf != ChangeNoop || m.Roots != ChangeNoop }

// anyProgram reports whether the task's own modes, or a sibling's, pass a test.
func (t Task) anyProgram(test func(Modes) bool) bool {
	return test(t.Modes()) || slices.ContainsFunc(t.Deliver, func(d Deliver) bool { return test(d.Modes()) })
}

// StaggerSlots returns how many slots a cycle has, or 0 without stagger.
func (t Task) StaggerSlots() int {
	if t.Stagger == 0 {
		return 0
	}
	return int(t.SplayFor(ChangeRestart) / t.Stagger)
}

// SlotFor returns the slot of the allocation with an index. The warning is set if it
// has to share that with another.
func (t Task) SlotFor(index int) (slot int, warning string) {
	switch slots := t.StaggerSlots(); {
	case t.StaggerSlot != nil:
		return *t.StaggerSlot, ""
	case slots == 0:
		return 0, ""
	case index < slots:
		return index, ""
	default:
		return index % slots, fmt.Sprintf("The allocations with the indexes %d and %d restart together, since splay has room for only %d slots of stagger; "+
			"raise splay to stagger times the group's count", index%slots, index, slots)
	}
}

// ReloadCheck is the reload_check block.
type ReloadCheck struct {
	Address netip.AddrPort `json:"address"`
	Timeout time.Duration  `json:"timeout"`
}
