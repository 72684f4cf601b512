package driver

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestInheritedUserLastsUntilAnotherAllocationHasIt(t *testing.T) {
	r := newRegistry()
	for uid, alloc := range map[uint32]string{80001: "ours", 80002: "theirs"} {
		r.claimUser(&task{handleState: handleState{Task: nomad.Task{AllocID: alloc}, UID: uid, DynamicUser: true}, slot: state.SlotFor("", alloc, "")})
	}
	if got := r.usersOf("ours", []uint32{80003, 80002, 80001}); !slices.Equal(got, []uint32{80001, 80003}) {
		t.Errorf("got %v", got)
	}
}

func TestSidecarTokenIsReadOnlyForAProxyAndThroughNoLink(t *testing.T) {
	dir := t.TempDir()
	path, victim := filepath.Join(dir, "web/secrets/si_token"), filepath.Join(dir, "plugin.token")
	testkit.Must(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o777), os.WriteFile(path, []byte("own\n"), 0o440), os.WriteFile(victim, []byte("stolen"), 0o600)))
	k := &task{handleState: handleState{Task: nomad.Task{AllocDir: dir, Name: "web"}}}
	got := []string{k.sidecarToken()}
	k.Proxy = &proxyState{}
	got = append(got, k.sidecarToken())
	for _, link := range []func(string, string) error{os.Symlink, os.Link} {
		testkit.Must(t, errors.Join(os.Remove(path), link(victim, path)))
		got = append(got, k.sidecarToken())
	}
	if want := []string{"", "own", "", ""}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
