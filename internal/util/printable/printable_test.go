package printable

import (
	"encoding/json"
	"strings"
	"testing"
)

func TestLine(t *testing.T) {
	for name, tc := range map[string]struct{ in, want string }{
		"plain":              {`web "1" it's C:\x`, `web "1" it's C:\x`},
		"other scripts":      {"café-日本語", "café-日本語"},
		"colour":             {"\x1b[31mred", `\x1b[31mred`},
		"forged row":         {"a\r\nb\tc", `a\r\nb\tc`},
		"8-bit control":      {"\u009b2J", `\u009b2J`},
		"reversed direction": {"\u202etxt", `\u202etxt`},
		"line separator":     {"a\u2028b", `a\u2028b`},
		"not UTF-8":          {"a\xff\x9b", `a\xff\x9b`},
	} {
		if got := Line(tc.in); got != tc.want {
			t.Errorf("%s: Line(%q) = %q, want %q", name, tc.in, got, tc.want)
		}
	}
}

func TestLinesKeepsOnlyLineBreaks(t *testing.T) {
	if got, want := Lines("a\r\n\x1bb\n"), "a\\r\n\\x1bb\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestJSONKeepsTheValue(t *testing.T) {
	const hidden = "\x1b\x7f\u009b\u202e\U000e0041"
	encoded, err := json.Marshal("é" + hidden)
	if err != nil {
		t.Fatal(err)
	}
	safe := JSON(encoded)
	if strings.ContainsAny(safe, hidden) {
		t.Errorf("%q still holds unprintable characters", safe)
	}
	var got string
	if err := json.Unmarshal([]byte(safe), &got); err != nil || got != "é"+hidden {
		t.Errorf("%s decodes to %q, %v", safe, got, err)
	}
}
