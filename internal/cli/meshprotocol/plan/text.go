package plan

import (
	"fmt"
	"slices"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

// Text returns the plan for an operator to read, in the manner of nomad job plan.
func (p Plan) Text() string {
	var b strings.Builder
	for _, line := range p.Summary {
		fmt.Fprintln(&b, line)
	}
	for i, step := range p.Steps {
		writeStep(&b, i+1, step)
	}
	writeSection(&b, "Cannot be put back", p.Losses)
	writeSection(&b, "Traffic", p.interruptions())
	writeSection(&b, "Warnings", p.Warnings)
	return b.String()
}

func writeStep(b *strings.Builder, number int, step Step) {
	var remark string
	if step.Temporary {
		remark = " (temporarily)"
	}
	fmt.Fprintf(b, "\n%2d. %s%s\n", number, step, remark)
	before, after := step.Before.lines(), step.After.lines()
	for _, line := range before {
		if !slices.Contains(after, line) {
			fmt.Fprintf(b, "    - %s\n", line)
		}
	}
	for _, line := range after {
		if !slices.Contains(before, line) {
			fmt.Fprintf(b, "    + %s\n", line)
		}
	}
	if !slices.Equal(before, after) && slices.Equal(slices.Sorted(slices.Values(before)), slices.Sorted(slices.Values(after))) {
		fmt.Fprintln(b, "    (the same items in another order)")
	}
}

func writeSection(b *strings.Builder, heading string, items []string) {
	if len(items) > 0 {
		fmt.Fprintf(b, "\n%s:\n", heading)
	}
	for _, item := range items {
		fmt.Fprintf(b, "  - %s\n", item)
	}
}

// interruptions says which traffic suffers while the steps run.
func (p Plan) interruptions() []string {
	last := map[Key]int{}
	for i, step := range p.Steps {
		last[step.Entry().Key()] = i
	}
	var lines, switched []string
	for i, step := range p.Steps {
		e := step.Entry()
		if e.Kind == ServiceDefaults {
			switched = append(switched, e.Name)
		}
		if end := last[e.Key()]; step.Temporary {
			lines = append(lines, fmt.Sprintf("From step %d to step %d, %s.", i+1, end+1, step.interruption()))
		}
	}
	if len(switched) > 0 {
		lines = append(lines, fmt.Sprintf("The proxies of %s and of their callers are reconfigured. Open connections may close, and requests may fail until every proxy has the change.", printable.Quoted(switched)))
	}
	return lines
}

// interruption says what a temporary step stops.
func (s Step) interruption() string {
	e := s.Before
	if s.After == nil {
		return fmt.Sprintf("calls to %q bypass its %s", e.Name, e.Kind)
	}
	var stopped []string
	for _, l := range e.spec.Listeners {
		for _, service := range l.Services {
			name, ok := e.named(service)
			if ok && !slices.ContainsFunc(s.After.listenersOf(name), func(kept listener) bool { return kept.Port == l.Port }) {
				stopped = append(stopped, fmt.Sprintf("serves %q on port %d", service.Name, l.Port))
			}
		}
	}
	for _, l := range e.links() {
		if e.Kind == Resolver {
			stopped = append(stopped, fmt.Sprintf("%s %q", l.verb, l.spelled))
		}
	}
	return fmt.Sprintf("%s no longer %s", e, strings.Join(stopped, " or "))
}
