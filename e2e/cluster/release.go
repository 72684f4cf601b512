package cluster

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const (
	releaseCommit = "a75ec8a8ee6857ee76b6d11f579aa98bc287d137"
	// FirstReleaseVersion is stamped into that build, so that a node shows which one it runs.
	FirstReleaseVersion = "0.0.1"
)

// FirstRelease builds the plugin's first release from the repository's history, and
// keeps it under bin/ for later runs.
func FirstRelease(t TB) string {
	t.Helper()
	goMod, err := output(exec.Command("go", "env", "GOMOD"))
	testkit.Must(t, err)
	repository := filepath.Dir(string(goMod))
	binary := filepath.Join(repository, "bin", "release-"+releaseCommit[:7], pluginName)
	if _, err := os.Stat(binary); err == nil {
		return binary
	}
	source, err := os.MkdirTemp("", "release")
	testkit.Must(t, err)
	defer os.RemoveAll(source)
	testkit.Must(t, exportRelease(repository, source))
	// Renamed into place, so that an interrupted build is never taken for a whole one.
	partial := fmt.Sprint(binary, ".", os.Getpid())
	build := exec.Command("go", "build", "-trimpath", "-buildvcs=false", "-o", partial,
		"-ldflags", "-s -w -X github.com/nomad-driver-leaf/nomad-driver-leaf/internal/version.version="+FirstReleaseVersion, // its path in that commit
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
		fix := "use a git clone that has the project's history"
		if shallow, _ := output(exec.Command("git", "-C", clone, "rev-parse", "--is-shallow-repository")); bytes.HasPrefix(shallow, []byte("true")) {
			fix = "this clone is shallow, so run git fetch --unshallow"
		}
		return fmt.Errorf("read the first release, commit %.7s: %w; %s", releaseCommit, err, fix)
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
