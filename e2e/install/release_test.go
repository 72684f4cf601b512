package install

import (
	"bytes"
	"crypto/sha256"
	"debug/elf"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/metrics"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// fromMake returns a variable that make test-install sets.
func fromMake(t *testing.T, variable string) string {
	t.Helper()
	value := os.Getenv(variable)
	if value == "" {
		t.Skipf("%s is not set: run make test-install", variable)
	}
	return value
}

// released returns one file of the release, and the version in its name.
func released(t *testing.T, arch, format string) (path, version string) {
	t.Helper()
	suffix := "_linux_" + arch + "." + format
	found, err := filepath.Glob(filepath.Join(fromMake(t, "LEAF_DIST"), name+"_*"+suffix))
	if err != nil || len(found) != 1 {
		t.Fatalf("want one file that ends in %s, found %q, %v", suffix, found, err)
	}
	return found[0], strings.TrimSuffix(strings.TrimPrefix(filepath.Base(found[0]), name+"_"), suffix)
}

func TestReleaseIsWholeForBothArchitectures(t *testing.T) {
	sums := readFile(t, filepath.Join(fromMake(t, "LEAF_DIST"), "SHA256SUMS"))
	for arch, want := range map[string]struct {
		machine elf.Machine
		rpm     string
	}{"amd64": {elf.EM_X86_64, "x86_64"}, "arm64": {elf.EM_AARCH64, "aarch64"}} {
		files := map[string]string{}
		for _, format := range []string{"zip", "deb", "rpm"} {
			files[format], _ = released(t, arch, format)
			wantIn(t, sums, fmt.Sprintf("%x  %s\n", sha256.Sum256([]byte(readFile(t, files[format]))), filepath.Base(files[format])))
		}
		binary := run(t, nil, "unzip", "-p", files["zip"], name)
		program, err := elf.NewFile(strings.NewReader(binary))
		testkit.Must(t, err)
		if program.Machine != want.machine || program.Section(".interp") != nil {
			t.Errorf("%s holds a binary for %v, or one that is not static", files["zip"], program.Machine)
		}
		wantIn(t, run(t, nil, "unzip", "-p", files["zip"], "LICENSE.txt"), "github.com/hashicorp/go-plugin@")

		// Each package holds that same binary.
		root := t.TempDir()
		run(t, nil, "dpkg-deb", "--extract", files["deb"], root)
		if readFile(t, root+"/usr/bin/"+name) != binary {
			t.Errorf("%s holds another binary than the zip", files["deb"])
		}
		wantIn(t, run(t, nil, "dpkg-deb", "--field", files["deb"]), "Architecture: "+arch)
		described := run(t, nil, "rpm", "--dbpath", t.TempDir(), "--query", "--package", "--queryformat", "%{ARCH} [%{FILEDIGESTS} ]", files["rpm"])
		wantIn(t, described, want.rpm+" ")
		wantIn(t, described, fmt.Sprintf("%x", sha256.Sum256([]byte(binary))))
	}
}

func TestAlertRulesFireWhenTheyShould(t *testing.T) {
	run(t, nil, fromMake(t, "PROMTOOL"), "test", "rules", checkout+"/example/alerts_test.yml")
}

func TestPrometheusAcceptsTheMetrics(t *testing.T) {
	now := time.Now()
	m := metrics.New()
	task := metrics.Task{JobID: "a\"} 1\n\\\xff\x1b", NotAfter: now, NotifiedNotAfter: now, NextRenewal: now}
	m.CountRequest("sign", nil)
	cmd := exec.CommandContext(t.Context(), fromMake(t, "PROMTOOL"), "check", "metrics")
	cmd.Stdin = bytes.NewReader(m.Text(metrics.Snapshot{Tasks: []metrics.Task{task}}, now))
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}
