package docs

import (
	"cmp"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/hcl"
	"github.com/hashicorp/hcl/hcl/token"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
)

var (
	firstKeyword = regexp.MustCompile(`(?m)^\s*([A-Za-z_]+)\b`)
	jobKeyword   = regexp.MustCompile(`(?m)^\s*job "[^"]*" \{`)
)

// asJob completes a part of a job. It returns "" for HCL of another kind.
func asJob(text string) string {
	if jobKeyword.MatchString(text) {
		return text
	}
	switch firstKeyword.FindStringSubmatch(text)[1] {
	case "group":
		return "job \"docs\" {\n" + text + "}\n"
	case "task":
		// The group has the ports and the siblings that the task names.
		var ports, siblings strings.Builder
		for _, label := range slices.Compact(slices.Sorted(slices.Values(captured(`\$\{NOMAD_(?:PORT|ADDR|IP)_(\w+)`, text)))) {
			fmt.Fprintf(&ports, "port %q {}\n", label)
		}
		for _, name := range append(captured(`deliver \{\s+task += "(\w+)"`, text), "main-of-docs") {
			fmt.Fprintf(&siblings, "task %q {\ndriver = \"raw_exec\"\n}\n", name)
		}
		return asJob(fmt.Sprintf("group \"docs\" {\nnetwork {\n%s}\n%s%s}\n", &ports, text, &siblings))
	case "config":
		return asJob("task \"docs\" {\ndriver = \"leaf\"\n" + text + "}\n")
	}
	return ""
}

func TestEveryPieceOfHCLIsValid(t *testing.T) {
	for _, p := range allPages(t) {
		for _, b := range p.blocks {
			if b.language != "hcl" && !jobKeyword.MatchString(b.text) {
				continue
			}
			t.Run(fmt.Sprintf("%s:%d", p.path, b.line), func(t *testing.T) {
				t.Parallel()
				if b.language == "sh" {
					for _, job := range captured(`(?s)^(job ".*?)^EOF$`, b.text) {
						checkJob(t, job)
					}
				} else if job := asJob(b.text); job != "" {
					checkJob(t, job)
				} else {
					checkAgentConfig(t, b.text)
				}
			})
		}
	}
}

func TestSamplePluginBlockIsValidWithItsOptionsOn(t *testing.T) {
	sample := read(t, "../packaging/leaf.hcl")
	checkAgentConfig(t, read(t, "../example/client.hcl"))
	checkAgentConfig(t, sample)
	enabled := regexp.MustCompile(`(?m)^(\s+)# (\s*[a-z_]+ +[={].*|\})$`).ReplaceAllString(sample, "$1$2")
	if enabled == sample {
		t.Fatal("found no option to turn on")
	}
	checkAgentConfig(t, enabled)
}

// checkAgentConfig checks the syntax, and our plugin block if there is one.
func checkAgentConfig(t *testing.T, text string) {
	var agent struct {
		Plugins []struct {
			Name   string         `hcl:",key"`
			Config map[string]any `hcl:"config"`
			// Nomad ignores a key outside config.
			Stray map[string][]token.Pos `hcl:",unusedKeyPositions"`
		} `hcl:"plugin"`
	}
	if err := hcl.Decode(&agent, text); err != nil {
		t.Fatal(err)
	}
	for _, plugin := range agent.Plugins {
		if !strings.Contains(plugin.Name, "leaf") {
			continue
		}
		if plugin.Name != "nomad-driver-leaf" || len(plugin.Stray) > 0 {
			t.Errorf("the plugin block has the label %q, and these keys outside config: %v", plugin.Name, plugin.Stray)
		}
		if _, err := config.DecodePlugin(plugin.Config, func(string) string { return "" }); err != nil {
			t.Error(err)
		}
	}
}

// checkJob leaves a task's config to our validate, since Nomad does not look at it.
func checkJob(t *testing.T, text string) {
	runNomad(t, text, "job", "validate", "-")
	var out strings.Builder
	job := runNomad(t, text, "job", "run", "-output", "-")
	if status := cli.Run([]string{"validate", "-"}, strings.NewReader(job), &out, &out); status != 0 || !strings.Contains(out.String(), "Warnings: 0") {
		t.Error(out.String())
	}
}

func TestEveryExampleIsValid(t *testing.T) {
	for _, path := range glob(t, "../example/*.nomad.hcl") {
		t.Run(path, func(t *testing.T) {
			t.Parallel()
			checkJob(t, read(t, path))
		})
	}
}

func nomadBinary(t *testing.T) string {
	path, err := exec.LookPath(cmp.Or(os.Getenv("NOMAD_BIN"), "nomad"))
	if err != nil {
		t.Fatalf("find nomad (set NOMAD_BIN, or run make test-unit, which installs it): %v", err)
	}
	return path
}

// runNomad gives the command an agent that fails, so that it validates by itself.
func runNomad(t *testing.T, stdin string, args ...string) string {
	agent := httptest.NewServer(http.NotFoundHandler())
	defer agent.Close()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), nomadBinary(t), args...)
	// One example has a variable with no default.
	cmd.Dir, cmd.Env = "..", []string{"NOMAD_ADDR=" + agent.URL, "NOMAD_VAR_server=192.0.2.1:443"}
	cmd.Stdin, cmd.Stderr = strings.NewReader(stdin), &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("nomad %s: %v\n%s%s", strings.Join(args, " "), err, out, stderr.String())
	}
	return string(out)
}

// make test-examples runs the jobs, so an excerpt is as true as its job.
func TestRecipesQuoteTheirJobs(t *testing.T) {
	recipes, quoted := readPage(t, "recipes.md"), 0
	squeeze := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	for _, b := range recipes.blocks {
		jobs := captured(`\]\((\.\./example/\w+\.nomad\.hcl)\)`, strings.Join(recipes.prose[:b.line], "\n"))
		if len(jobs) == 0 {
			continue // the node's settings, which e2e/examples reads from the page
		}
		job := jobs[len(jobs)-1]
		for line := range strings.Lines(b.text) {
			if quoted++; !strings.HasPrefix(line, "#") && !strings.Contains(squeeze(read(t, job)), squeeze(line)) {
				t.Errorf("recipes.md:%d: %s does not hold %q", b.line, job, line)
			}
		}
	}
	if quoted == 0 {
		t.Error("found no excerpt")
	}
}
