package config

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

func TestEveryKeyIsInItsReference(t *testing.T) {
	for page, schema := range map[string]Schema{"job.md": TaskSchema(), "plugin.md": PluginSchema()} {
		text, err := os.ReadFile("../../docs/" + page)
		if err != nil {
			t.Fatal(err)
		}
		for _, key := range schema.Flatten() {
			_, row, found := strings.Cut(string(text), "\n| `"+key.Name+"` |")
			row, _, _ = strings.Cut(row, "\n")
			if !found {
				t.Errorf("docs/%s has no row for %s", page, key.Name)
			} else if limit := fmt.Sprintf("At most %d", key.Limit); key.Limit > 0 && !strings.Contains(row, limit) {
				t.Errorf("docs/%s: the row for %s does not say %q", page, key.Name, limit)
			}
		}
	}
}
