package plan

import (
	"fmt"
	"slices"
)

// An Original is an entry as it was before a plan ran.
type Original struct {
	Kind Kind   `json:"kind"`
	Name string `json:"name"`
	// Entry is nil if the entry did not exist.
	Entry *Entry `json:"entry"`
	// Written holds the Digest of each form that the plan gives the entry, which
	// tells its own writes from other people's.
	Written []string `json:"written"`
}

// Originals returns what is needed to undo the steps, or any part of them.
func Originals(steps []Step) []Original {
	var originals []Original
	position := map[Key]int{}
	for _, step := range steps {
		e := step.Entry()
		i, seen := position[e.Key()]
		if !seen {
			i, position[e.Key()] = len(originals), len(originals)
			originals = append(originals, Original{Kind: e.Kind, Name: e.Name, Entry: step.Before})
		}
		originals[i].Written = append(originals[i].Written, step.After.Digest())
	}
	return originals
}

// Key returns the identity of the entry.
func (o Original) Key() Key { return KeyOf(o.Kind, o.Name) }

// String names the entry, as in `service-router "web"`.
func (o Original) String() string { return fmt.Sprintf("%s %q", o.Kind, o.Name) }

// Check refuses an Original that no plan could have made.
func (o Original) Check() error {
	switch {
	case !slices.Contains(writableKinds(), o.Kind):
		return fmt.Errorf("a backup never holds the kind %q", o.Kind)
	case o.Name == "":
		return fmt.Errorf("a %s has no name", o.Kind)
	case o.Entry != nil && o.Entry.Key() != o.Key():
		return fmt.Errorf("the place of %s holds %s", o, o.Entry)
	}
	return nil
}

// changedByOthers reports whether now is a form that the plan neither found nor wrote.
func (o Original) changedByOthers(now *Entry) bool {
	return !now.Equal(o.Entry) && !slices.Contains(o.Written, now.Digest())
}

// Restore plans the way back to the originals from any state, including the
// middle of an interrupted plan.
func Restore(mesh Mesh, originals []Original) (Plan, error) {
	var p Plan
	goal := mesh.clone()
	for _, o := range originals {
		goal.Set(o.Key(), o.Entry)
		if o.changedByOthers(mesh[o.Key()]) {
			p.Losses = append(p.Losses, fmt.Sprintf("Someone else has changed %s since the backup. That change is undone too.", o))
		}
	}
	m := newMove(mesh, goal, anyEntry)
	var err error
	if p.Steps, err = m.steps(); err != nil {
		return Plan{}, fmt.Errorf("the backup does not fit the entries that Consul has now: %w", err)
	}
	p.Summary = []string{"Every entry is already as the backup has it."}
	if len(p.Steps) > 0 {
		p.Summary = []string{fmt.Sprintf("Put back %d of the %d entries in the backup.", len(m.changed), len(originals))}
	}
	return p, nil
}

// Rollback plans the undoing of steps that were tried. Unlike Restore it touches
// no other entry, and none that someone else has written since. Where that rules
// out a full return, it returns the steps that are possible.
func Rollback(mesh Mesh, tried []Step) []Step {
	goal, ours := mesh.clone(), map[Key]bool{}
	for _, o := range Originals(tried) {
		if !o.changedByOthers(mesh[o.Key()]) {
			goal.Set(o.Key(), o.Entry)
			ours[o.Key()] = true
		}
	}
	m := newMove(mesh, goal, func(key Key) bool { return ours[key] })
	steps, err := m.steps()
	if err != nil {
		steps, _ = m.direct()
	}
	return steps
}
