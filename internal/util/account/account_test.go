package account

import (
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// directory answers as glibc's getent does. e2e/manual runs the real one.
const directory = `
case "$1 $3" in
"passwd ann lee" | "passwd 52001") echo 'ann lee:*:52001:52002:Ann:/home/ann:/bin/sh' ;;
"initgroups ann lee") echo 'ann lee               52003 52002' ;;
"group crew" | "group 52003") echo 'crew:*:52003:ann lee' ;;
"passwd +0" | "passwd 00") echo 'root:x:0:0:root:/root:/bin/sh' ;;
"group +0") echo 'root:x:0:' ;;
"passwd minus") echo 'minus:*:4294967295:1::/:/bin/sh' ;;
"passwd short") echo 'short:the-hash' ;;
*) exit 2 ;;
esac`

func useGetent(t *testing.T, script string) {
	dir := t.TempDir()
	testkit.Must(t, os.WriteFile(filepath.Join(dir, "getent"), []byte("#!/bin/sh\n"+script), 0o755))
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
}

func TestUserThatOnlyNSSKnows(t *testing.T) {
	useGetent(t, directory)
	want := User{Name: "ann lee", Home: "/home/ann", UID: 52001, GID: 52002, Groups: []uint32{52002, 52003}}
	if got, err := UserByName("ann lee"); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("by name: got %+v, %v", got, err)
	}
	if got, err := UserByID(52001); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("by ID: got %+v, %v", got, err)
	}
	if got, err := GroupByName("crew"); err != nil || got != 52003 {
		t.Errorf("the group: got %d, %v", got, err)
	}
	for id, want := range map[uint32]bool{0: true, 52001: true, 52003: true, 52004: false} {
		if got, err := Taken(id); err != nil || got != want {
			t.Errorf("Taken(%d) = %t, %v", id, got, err)
		}
	}
}

func TestNamesThatAreNotFound(t *testing.T) {
	useGetent(t, directory)
	for _, name := range []string{"no-such-name", "", "+0", "00", "52001", "a\x00b"} {
		if got, err := UserByName(name); !errors.Is(err, ErrNotFound) {
			t.Errorf("user %q: got %+v, %v", name, got, err)
		}
		if got, err := GroupByName(name); !errors.Is(err, ErrNotFound) {
			t.Errorf("group %q: got %d, %v", name, got, err)
		}
	}
}

func TestHostsGetentTakesNoNameForAnOption(t *testing.T) {
	for _, name := range []string{"no-such-name", "--help"} {
		if got, err := UserByName(name); !errors.Is(err, ErrNotFound) {
			t.Errorf("user %q: got %+v, %v", name, got, err)
		}
	}
}

func TestUnusableEntriesAreRefused(t *testing.T) {
	useGetent(t, directory)
	for name, want := range map[string]string{"minus": "unusable IDs", "short": "2 fields, not 7"} {
		if _, err := UserByName(name); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "the-hash") {
			t.Errorf("user %q: got %v, want %q", name, err, want)
		}
	}
}

func TestBrokenNSSIsNotTakenForAnAnswer(t *testing.T) {
	defer func(usual time.Duration) { getentTimeout = usual }(getentTimeout)
	for _, c := range []struct {
		script  string
		timeout time.Duration
		want    string
	}{
		{"exit 1", getentTimeout, "exit status 1"},
		{"exec sleep 60", 50 * time.Millisecond, "no answer within 50ms"},
	} {
		useGetent(t, c.script)
		getentTimeout = c.timeout
		_, userErr := UserByName("ann")
		_, takenErr := Taken(52004)
		for _, err := range []error{userErr, takenErr} {
			if !errors.Is(err, ErrUnavailable) || !strings.Contains(err.Error(), c.want) {
				t.Errorf("%s: got %v, want %q", c.script, err, c.want)
			}
		}
		if root, err := UserByName("root"); err != nil || root.UID != 0 {
			t.Errorf("%s: a local user needs no getent, but got %+v, %v", c.script, root, err)
		}
	}
}

// A user must not run with only some of its groups.
func TestGroupsThatCannotBeReadFailTheLookup(t *testing.T) {
	useGetent(t, `[ "$1" != initgroups ] || exit 1`+directory)
	if got, err := UserByName("ann lee"); !errors.Is(err, ErrUnavailable) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func BenchmarkTaken(b *testing.B) {
	for b.Loop() {
		if _, err := Taken(80123); err != nil {
			b.Fatal(err)
		}
	}
}
