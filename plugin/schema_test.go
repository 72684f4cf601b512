package plugin

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/plugin/proto"
)

// After a client restart Nomad checks running tasks against the schema, and
// kills those that no longer fit.
func TestTaskSchemaOnlyGrows(t *testing.T) {
	const pinned = "testdata/task-schema.txt"
	schema := must(serve(t, &fakeDriver{}).TaskConfigSchema(t.Context(), &proto.TaskConfigSchemaRequest{}))(t)
	current := describe("", schema.GetSpec())
	for line := range strings.Lines(string(must(os.ReadFile(pinned))(t))) {
		line = strings.TrimSpace(line)
		if i := slices.Index(current, line); i >= 0 {
			current = slices.Delete(current, i, i+1)
		} else if !strings.HasPrefix(line, "#") {
			t.Errorf("%q was removed or changed, so an upgrade would kill the tasks that use it; put it back", line)
		}
	}
	for _, line := range current {
		t.Errorf("add %q to %s", line, pinned)
	}
}

// Nomad's agent panics when two blocks of a list evaluate to different types.
func TestRepeatedBlocksHoldOnlyFixedTypes(t *testing.T) {
	for _, schema := range []config.Schema{config.PluginSchema(), config.TaskSchema()} {
		for _, key := range schema.Flatten() {
			for _, line := range describe(key.Name+".", specOf(key.Keys)) {
				if key.Kind == config.Blocks && strings.HasSuffix(line, " any") {
					t.Errorf("%s: give it a fixed type", line)
				}
			}
		}
	}
}

func describe(prefix string, object *proto.Spec) (lines []string) {
	for _, spec := range object.GetObject().GetAttributes() {
		switch kind := spec.GetBlock().(type) {
		case *proto.Spec_Attr:
			lines = append(lines, prefix+kind.Attr.GetName()+" "+kind.Attr.GetType())
		case *proto.Spec_BlockValue:
			name := prefix + kind.BlockValue.GetName()
			lines = append(append(lines, name+" block"), describe(name+".", kind.BlockValue.GetNested())...)
		case *proto.Spec_BlockList:
			name := prefix + kind.BlockList.GetName()
			lines = append(append(lines, name+" blocks"), describe(name+".", kind.BlockList.GetNested())...)
		}
	}
	return lines
}
