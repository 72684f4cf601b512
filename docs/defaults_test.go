package docs

import (
	"fmt"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/hashicorp/hcl"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
)

// defaultRow matches a key whose default is one value, with or without a variable
// before it.
var defaultRow = regexp.MustCompile("(?m)^\\| `([a-z_.0-9]+)` \\|(?: `[A-Z_]+` \\|| \\|)? `([^`A-Z][^`]*)` \\|")

// Writing a key's documented default must change nothing. Some keys have an
// effect only beside others, so each is tried in the first setting that takes it.
func TestDocumentedDefaultsAreTheRealOnes(t *testing.T) {
	const task = `service = "web" command = "app" `
	checkDefaults(t, "job.md", config.DecodeTask,
		task+`change_mode = "restart" @`,
		task+`change_mode = "signal" @ deliver { task = "b" owner = "1" change_mode = "signal" @deliver }`,
		task+`change_mode = "script" change_script { command = "reload" @change_script }`,
		task+`change_mode = "noop" reload_check { address = 1 @reload_check }`,
		task+`change_mode = "noop" deliver { task = "b" owner = "1" change_mode = "noop" reload_check { address = 1 @deliver.reload_check } }`)
	checkDefaults(t, "plugin.md", func(raw map[string]any) (config.Plugin, error) {
		plugin, err := config.DecodePlugin(raw, func(string) string { return "" })
		// These say only whether the address was written.
		plugin.Consul.DefaultAddress, plugin.Nomad.DefaultAddress = false, false
		return plugin, err
	}, `@ nomad { @nomad }`, `issuer = "servers" consul { @consul } nomad { rejoin = true @nomad }`)
}

// In a setting, "@" marks the place for a top-level key and "@name" that for a
// key of the block.
var place = regexp.MustCompile(`@[\w.]*`)

func checkDefaults[T any](t *testing.T, page string, decode func(map[string]any) (T, error), settings ...string) {
	text := read(t, page)
	decodeWith := func(setting, block, line string) (decoded T, err error) {
		var raw map[string]any
		if err := hcl.Decode(&raw, place.ReplaceAllStringFunc(setting, func(mark string) string {
			if mark == "@"+block {
				return line
			}
			return ""
		})); err != nil {
			t.Fatalf("%s: %s: %v", page, line, err)
		}
		return decode(raw)
	}
	checked := 0
rows:
	for _, row := range defaultRow.FindAllStringSubmatch(text, -1) {
		dot := strings.LastIndex(row[1], ".")
		block, key := row[1][:max(dot, 0)], row[1][dot+1:]
		value := row[2]
		// state_dir depends on the user, and e2e/manual has both cases.
		if value == "[]" || key == "state_dir" || strings.Contains(value, "<") {
			continue
		}
		if strings.Contains(value, ":") { // an address
			value = fmt.Sprintf("%q", value)
		}
		for _, setting := range settings {
			written, err := decodeWith(setting, block, key+" = "+value)
			if err != nil || !strings.Contains(setting+" ", "@"+block+" ") {
				continue
			}
			if omitted, err := decodeWith(setting, block, ""); err != nil || !reflect.DeepEqual(written, omitted) {
				t.Errorf("%s: %s is not the default of %s (%v)", page, value, row[1], err)
			}
			checked++
			continue rows
		}
		t.Errorf("%s: no setting takes %s = %s", page, row[1], value)
	}
	if checked == 0 {
		t.Errorf("%s: found no default", page)
	}
	t.Logf("%s: checked %d defaults", page, checked)
}
