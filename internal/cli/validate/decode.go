package validate

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// maxTries bounds the search for values with which a config block is right.
const maxTries = 1024

var errUndecided = errors.New("too many of its keys depend on the node, so it was not checked")

// decode is config.DecodeTask for a block with runtime variables. A value that is not known
// gets a placeholder. Where other keys depend on it, each possible value is tried, and the
// block is wrong only if it is with all of them.
func (v *variables) decode(raw map[string]any) (config.Task, error) {
	if len(raw) == 0 {
		return config.Task{}, errfix.With(errors.New("Root value must be object"), //nolint:staticcheck // these are Nomad's words
			`Nomad refuses an empty config block, so set at least service`)
	}
	var first, surest error
	for try := range maxTries {
		f := filler{variables: v, rest: try}
		filled := f.fill(raw, "config").(map[string]any)
		if f.err != nil {
			return config.Task{}, f.err
		}
		if f.rest > 0 {
			return config.Task{}, cmp.Or(surest, first)
		}
		task, err := config.DecodeTask(filled)
		if err == nil {
			return task, nil
		}
		// An error that names a key which was guessed may be about the guess.
		if first = cmp.Or(first, err); !slices.ContainsFunc(f.guessed, func(key string) bool { return strings.Contains(err.Error(), key) }) {
			surest = cmp.Or(surest, err)
		}
	}
	return config.Task{}, errUndecided
}

// filler makes one try. The digits of rest choose among each key's possible values.
type filler struct {
	*variables

	rest    int
	guessed []string
	err     error
}

func (f *filler) fill(value any, key string) any {
	switch value := value.(type) {
	case string:
		text, known, err := f.expand(value)
		if err != nil {
			f.err = cmp.Or(f.err, fmt.Errorf("%.64s: %w", key, err))
		}
		if !known {
			return f.guess(key, value)
		}
		return text
	case []any:
		items := make([]any, len(value))
		for i, item := range value {
			items[i] = f.fill(item, key)
		}
		return items
	case map[string]any:
		block := make(map[string]any, len(value))
		for _, name := range slices.Sorted(maps.Keys(value)) {
			if key == "ulimit" {
				block[name] = f.fill(value[name], key)
			} else {
				block[name] = f.fill(value[name], name)
			}
		}
		return block
	}
	return value
}

// guess returns "" for most optional keys, which counts as left out.
func (f *filler) guess(key, spelled string) string {
	switch key {
	case "change_mode", "roots_change_mode":
		return f.choose(key, "noop", "signal", "restart", "script")
	case "workload_api":
		return f.choose(key, "false", "true")
	case "stagger":
		return f.choose(key, "", "1s")
	case "splay":
		return f.choose(key, "", "24h")
	case "listen", "to", "address":
		return strconv.Itoa(f.newPort(spelled))
	case "ip_addresses":
		return hostIP
	case "owner", "ulimit":
		return "1"
	case "service", "task", "command", "args", "password", "users", "dns_names":
		return f.name("", spelled)
	case "path":
		return f.name("/", spelled)
	case "unveil":
		return f.name("r:/", spelled)
	}
	return ""
}

func (f *filler) choose(key string, choices ...string) string {
	choice := choices[f.rest%len(choices)]
	f.rest, f.guessed = f.rest/len(choices), append(f.guessed, key)
	return choice
}

func (f *filler) name(prefix, spelled string) string {
	f.placeholders++
	name := fmt.Sprintf("%s%d-%s", prefix, f.placeholders, marker)
	f.spelled[name] = spelled
	return name
}

func isPlaceholder(text string) bool { return strings.Contains(text, marker) }
