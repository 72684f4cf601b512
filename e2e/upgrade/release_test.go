package upgrade

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const (
	releaseCommit = "a75ec8a8ee6857ee76b6d11f579aa98bc287d137"
	// releaseVersion is stamped into that build, so that a node shows which one it runs.
	releaseVersion = "0.0.1"

	repository = "../.."
)

// releaseBinary builds the first release from the repository's history, and
// keeps it under bin/ for later runs.
func releaseBinary(t *testing.T) string {
	t.Helper()
	binary, err := filepath.Abs(filepath.Join(repository, "bin", "release-"+releaseCommit[:7], "nomad-driver-leaf"))
	testkit.Must(t, err)
	if _, err := os.Stat(binary); err == nil {
		return binary
	}
	source := t.TempDir()
	testkit.Must(t, exportRelease(repository, source))
	// Renamed into place, so that an interrupted build is never taken for a whole one.
	partial := fmt.Sprint(binary, ".", os.Getpid())
	build := exec.CommandContext(t.Context(), "go", "build", "-trimpath", "-buildvcs=false", "-o", partial,
		"-ldflags", "-s -w -X github.com/nomad-driver-leaf/nomad-driver-leaf/internal/version.version="+releaseVersion, // its path in that commit
		"./cmd/nomad-driver-leaf")
	build.Dir, build.Env = source, append(os.Environ(), "CGO_ENABLED=0", "GOWORK=off")
	_, err = output(build)
	testkit.Must(t, err)
	testkit.Must(t, os.Rename(partial, binary))
	return binary
}

// exportRelease writes the release's files from a clone into dir.
func exportRelease(clone, dir string) error {
	archive, err := output(exec.Command("git", "-C", clone, "archive", releaseCommit))
	if err != nil {
		fix := "run the test in a git clone that has the project's history"
		if shallow, _ := output(exec.Command("git", "-C", clone, "rev-parse", "--is-shallow-repository")); bytes.HasPrefix(shallow, []byte("true")) {
			fix = "this clone is shallow, so run git fetch --unshallow"
		}
		return fmt.Errorf("the upgrade test builds commit %.7s, which it cannot read: %w; %s", releaseCommit, err, fix)
	}
	unpack := exec.Command("tar", "-x", "-f", "-", "-C", dir)
	unpack.Stdin = bytes.NewReader(archive)
	_, err = output(unpack)
	return err
}

// output is cmd.Output, with the command's complaint in the error.
func output(cmd *exec.Cmd) ([]byte, error) {
	out, err := cmd.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%s: %w: %s", cmd.Args[0], err, bytes.TrimSpace(exit.Stderr))
	}
	return out, err
}

func TestReleaseBuildsFromHistory(t *testing.T) {
	out, err := output(exec.Command(releaseBinary(t), "version"))
	if err != nil || !strings.Contains(string(out), releaseVersion) {
		t.Errorf("version printed %q (%v), want %s", out, err, releaseVersion)
	}
}

func TestShallowCloneIsToldWhatToDo(t *testing.T) {
	origin, err := filepath.Abs(repository)
	testkit.Must(t, err)
	clone := t.TempDir()
	_, err = output(exec.Command("git", "clone", "--quiet", "--bare", "--depth=1", "file://"+origin, clone))
	testkit.Must(t, err)
	if err := exportRelease(clone, t.TempDir()); err == nil || !strings.Contains(err.Error(), "git fetch --unshallow") {
		t.Errorf("got %v, want advice on a shallow clone", err)
	}
}
