package policy

import (
	"errors"
	"slices"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
)

// Unveiled returns the paths to open to a task that Authorize has accepted.
func Unveiled(p config.Plugin, job nomad.Task, t config.Task) []sandbox.Unveil {
	granted := grantedPaths(p, job)
	if !p.UnveilByTask {
		// The task's own entries lie within these. Opening them by name could follow a
		// link out of a granted path, or show what is hidden within it.
		return granted
	}
	return append(granted, t.Unveil...)
}

func grantedPaths(p config.Plugin, job nomad.Task) []sandbox.Unveil {
	granted := slices.Clone(p.UnveilPaths)
	for _, rule := range rulesFor(p.Rules, job).rules {
		granted = append(granted, rule.Unveil...)
	}
	return granted
}

// missingPaths returns the entries of a task's unveil that ask for more than it has.
func missingPaths(p config.Plugin, job nomad.Task, t config.Task) ([]sandbox.Unveil, error) {
	switch {
	case p.UnveilByTask || len(t.Unveil) == 0:
		return nil, nil
	case p.Sandbox == config.SandboxNone:
		return nil, errors.New(`unveil: this node has sandbox = "none", so no path needs opening; ` +
			"remove unveil, or set unveil_by_task = true in the plugin's config")
	}
	granted := grantedPaths(p, job)
	return slices.DeleteFunc(slices.Clone(t.Unveil), func(asked sandbox.Unveil) bool { return covers(granted, asked) }), nil
}

func covers(granted []sandbox.Unveil, asked sandbox.Unveil) bool {
	for _, grant := range granted {
		if grant.Holds(asked.Path) {
			asked.Read = asked.Read && !grant.Read
			asked.Write = asked.Write && !grant.Write
			asked.Execute = asked.Execute && !grant.Execute
			asked.Create = asked.Create && !grant.Create
		}
	}
	return asked == sandbox.Unveil{Path: asked.Path}
}
