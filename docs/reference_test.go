package docs

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/metrics"
)

func captured(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile("(?m)"+pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}

// synopses returns the usage line of each command beneath words, from the help.
func synopses(t *testing.T, words ...string) (lines []string) {
	var help strings.Builder
	if status := cli.Run(append(words, "-help"), nil, &help, &help); status != 0 {
		t.Fatalf("%q -help exited %d: %s", words, status, help.String())
	}
	if _, table, isGroup := strings.Cut(help.String(), "\nCommands:\n"); isGroup {
		for _, name := range captured(`^  (\S+)`, table) {
			lines = append(lines, synopses(t, append(slices.Clone(words), name)...)...)
		}
		return lines
	}
	lines = captured(`^Usage: nomad-driver-leaf (.*)`, help.String())
	for _, option := range captured(`^  (-[a-z-]+)`, help.String()) {
		if !regexp.MustCompile(`[ \[]` + option + `[ \]]`).MatchString(lines[0]) {
			t.Errorf("the usage line %q lacks %s", lines[0], option)
		}
	}
	return lines
}

func TestEveryCommandAndOptionIsDocumented(t *testing.T) {
	text := strings.ReplaceAll(read(t, "commands.md"), `\|`, "|")
	all := synopses(t)
	if !slices.Contains(all, "version") {
		t.Fatalf("the help yields only %q", all)
	}
	for _, synopsis := range all {
		if !strings.Contains(text, "`"+synopsis+"`") {
			t.Errorf("commands.md lacks `%s`", synopsis)
		}
	}
}

func TestMetricsAndTheirDocsAgree(t *testing.T) {
	page := metrics.New().Text(metrics.Snapshot{}, time.Now())
	served := captured(`^# TYPE (\S+)`, string(page))
	text := read(t, "monitoring.md")
	if listed := captured("^\\| `(nomad_leaf_\\w+)`", text); !slices.Equal(slices.Sorted(slices.Values(listed)), slices.Sorted(slices.Values(served))) {
		t.Errorf("monitoring.md lists\n%q\nbut the plugin serves\n%q", listed, served)
	}
	rules := read(t, "../example/alerts.yml")
	for _, name := range captured(`(nomad_leaf_\w+)`, rules) {
		if !slices.Contains(served, name) {
			t.Errorf("the alert rules use %s, which is not served", name)
		}
	}
	for _, alert := range captured(`alert: (\w+)`, rules) {
		if !strings.Contains(text, "`"+alert+"`") {
			t.Errorf("monitoring.md lacks the alert %s", alert)
		}
	}
}

// Each code span in a table's first column is a message, with … for what varies.
func TestTroubleshootingQuotesRealMessages(t *testing.T) {
	source, quotes := stringsInSource(t), 0
	for i, line := range readPage(t, "troubleshooting.md").prose {
		if line == "## Messages from Nomad" {
			source = read(t, nomadBinary(t))
		}
		if !strings.HasPrefix(line, "| `") {
			continue
		}
		for _, span := range codeSpan.FindAllStringSubmatch(strings.Split(line, " | ")[0], -1) {
			for part := range strings.SplitSeq(span[1], "…") {
				if quotes++; !strings.Contains(source, strings.TrimSpace(part)) {
					t.Errorf("troubleshooting.md:%d: no message holds %q", i+1, part)
				}
			}
		}
	}
	if quotes == 0 {
		t.Error("found no quoted message")
	}
}

// stringsInSource returns the string literals of the product's code.
func stringsInSource(t *testing.T) string {
	var all strings.Builder
	collect := func(node ast.Node) bool {
		if literal, ok := node.(*ast.BasicLit); ok && literal.Kind == token.STRING {
			text, _ := strconv.Unquote(literal.Value) // the parser has checked it
			all.WriteString(text)                     // unseparated, so that "a" + "b" is found
		}
		return true
	}
	visit := func(path string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Ext(path) != ".go" || strings.HasSuffix(path, "_test.go") || strings.HasSuffix(filepath.Dir(path), "test") {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
		if err == nil {
			ast.Inspect(file, collect)
		}
		return err
	}
	for _, dir := range []string{"../driver", "../internal", "../plugin"} {
		if err := filepath.WalkDir(dir, visit); err != nil {
			t.Fatal(err)
		}
	}
	return all.String()
}
