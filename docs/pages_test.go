// Package docs holds the manual, and the tests that keep it true.
package docs

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// A page is a Markdown file, split into what is fenced and what is not.
type page struct {
	path string
	// prose has a blank line for each fenced one.
	prose  []string
	blocks []block
}

type block struct {
	language string
	line     int
	text     string
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func glob(t *testing.T, patterns ...string) (paths []string) {
	t.Helper()
	for _, pattern := range patterns {
		found, err := filepath.Glob(pattern)
		if err != nil {
			t.Fatal(err)
		}
		paths = append(paths, found...)
	}
	return paths
}

func allPages(t *testing.T) (pages []page) {
	for _, path := range glob(t, "*.md", "../*.md", "../example/*.md") {
		pages = append(pages, readPage(t, path))
	}
	return pages
}

func readPage(t *testing.T, path string) page {
	p := page{path: path}
	var open *block
	for i, line := range strings.Split(read(t, path), "\n") {
		language, isFence := strings.CutPrefix(strings.TrimSpace(line), "```")
		switch {
		case isFence && open == nil:
			open = &block{language: language, line: i + 1}
		case isFence:
			p.blocks, open = append(p.blocks, *open), nil
		case open != nil:
			open.text += line + "\n"
		default:
			p.prose = append(p.prose, line)
			continue
		}
		p.prose = append(p.prose, "")
	}
	if open != nil {
		t.Errorf("%s:%d: the fence is never closed", path, open.line)
	}
	return p
}

var (
	link        = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	codeSpan    = regexp.MustCompile("`([^`]+)`")
	heading     = regexp.MustCompile(`^#+ (.+)`)
	notInAnchor = regexp.MustCompile(`[^\pL\pN _-]`)
)

// anchors names the headings as GitHub does.
func (p page) anchors() (anchors []string) {
	for _, line := range p.prose {
		if match := heading.FindStringSubmatch(line); match != nil {
			anchors = append(anchors, strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
		}
	}
	return anchors
}

func TestLinksLeadSomewhere(t *testing.T) {
	for _, p := range allPages(t) {
		for i, line := range p.prose {
			for _, match := range link.FindAllStringSubmatch(codeSpan.ReplaceAllString(line, ""), -1) {
				file, anchor, _ := strings.Cut(match[1], "#")
				if strings.Contains(file, "://") {
					continue
				}
				target := p.path
				if file != "" {
					target = filepath.Join(filepath.Dir(p.path), file)
				}
				if _, err := os.Stat(target); err != nil {
					t.Errorf("%s:%d: %v", p.path, i+1, err)
				} else if anchor != "" && !slices.Contains(readPage(t, target).anchors(), anchor) {
					t.Errorf("%s:%d: %s has no heading #%s", p.path, i+1, target, anchor)
				}
			}
		}
	}
}

func TestReadmeLinksToEveryPage(t *testing.T) {
	readme := read(t, "../README.md")
	for _, path := range glob(t, "*.md") {
		if !strings.Contains(readme, "](docs/"+path) {
			t.Errorf("README.md does not link to docs/%s", path)
		}
	}
}
