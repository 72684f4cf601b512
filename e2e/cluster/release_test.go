package cluster

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestReleaseBuildsFromHistory(t *testing.T) {
	out, err := output(exec.Command(FirstRelease(t), "version"))
	if err != nil || !strings.Contains(string(out), FirstReleaseVersion) {
		t.Errorf("version printed %q (%v), want %s", out, err, FirstReleaseVersion)
	}
}

func TestShallowCloneIsToldWhatToDo(t *testing.T) {
	origin, err := filepath.Abs("../..")
	testkit.Must(t, err)
	clone := t.TempDir()
	_, err = output(exec.Command("git", "clone", "--quiet", "--bare", "--depth=1", "file://"+origin, clone))
	testkit.Must(t, err)
	if err := exportRelease(clone, t.TempDir()); err == nil || !strings.Contains(err.Error(), "git fetch --unshallow") {
		t.Errorf("got %v, want advice on a shallow clone", err)
	}
}
