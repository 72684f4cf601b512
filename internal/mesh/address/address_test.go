package address

import (
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestAddressesAsPeopleTypeThem(t *testing.T) {
	in := Allocation{Dir: "/data/alloc/1", Task: "web", MountDir: "/data/mounts/1-web"}
	for text, want := range map[string]string{
		"8080": "127.0.0.1:8080", ":8080": "127.0.0.1:8080", "LocalHost:1": "127.0.0.1:1", "[::1]:80": "[::1]:80",
		"[::]:80": ":80", "0.0.0.0:80": "0.0.0.0:80", "[::ffff:127.0.0.2]:80": "127.0.0.2:80",

		"unix://alloc/tmp/a": "unix://alloc/tmp/a", "unix:///alloc/tmp/a": "unix://alloc/tmp/a", "unix://../alloc/a": "unix://alloc/a",
		"unix:///data/alloc/1/alloc/a": "unix://alloc/a", "unix:///data/mounts/1-web/alloc/a": "unix://alloc/a",
		"unix:///data/alloc/1/web/secrets/a": "unix://secrets/a", "unix://./tmp//a": "unix://tmp/a",

		"": "not an address", "0": "not an address", "65536": "not an address", "db:80": "not an address", "tcp://127.0.0.1:80": "not an address",
		"${NOMAD_PORT_typo}": "did not fill in", "unix://": "not an address",
		"unix:///tmp/a": "not inside", "unix://alloc": "not inside", "unix://alloc/../../2/alloc/a": "not inside",
		"unix:///data/alloc/1/other/secrets/a": "not inside", "unix:///data/alloc/12/alloc/a": "not inside", "unix://private/a": "not inside",
	} {
		a, err := Parse(text, Loopback)
		if err == nil {
			a, err = in.Locate(a)
		}
		if err != nil {
			if !strings.Contains(err.Error(), want) {
				t.Errorf("%q: %v, want %s", text, err, want)
			}
			continue
		}
		var stored Address
		again, err := in.Locate(a)
		if err = cmp.Or(err, stored.UnmarshalText([]byte(a.String()))); err != nil || a.String() != want || stored != a || again != a {
			t.Errorf("%q is %s, is read back as %s and located again as %s (%v), want %s", text, a, stored, again, err, want)
		}
	}
}

func TestOverlaps(t *testing.T) {
	for pair, want := range map[string]bool{
		":1 127.0.0.1:1": true, "0.0.0.0:1 127.0.0.1:1": true, ":1 [::1]:1": true, "unix://a unix://a": true,
		"0.0.0.0:1 [::1]:1": false, "127.0.0.2:1 127.0.0.1:1": false, ":1 :2": false, "unix://a unix://b": false,
	} {
		first, second, _ := strings.Cut(pair, " ")
		a, _ := Parse(first, netip.Addr{})
		b, _ := Parse(second, netip.Addr{})
		if a.Overlaps(b) != want || b.Overlaps(a) != want {
			t.Errorf("%s: want %t", pair, want)
		}
	}
}

func TestSocketIsBoundThroughNoLink(t *testing.T) {
	in, outside := Allocation{Dir: t.TempDir(), Task: "web"}, t.TempDir()
	shared, victim := filepath.Join(in.Dir, "alloc"), filepath.Join(outside, "victim")
	testkit.Must(t, cmp.Or(os.Mkdir(shared, 0o777), os.WriteFile(victim, nil, 0o600), os.Symlink(outside, shared+"/tmp"), os.Symlink(victim, shared+"/a")))

	if _, err := in.ListenUnix(Address{Socket: "alloc/tmp/a"}, taskfs.Self(), 0o666); err == nil {
		t.Error("a socket was bound through a linked directory")
	}
	listener, err := in.ListenUnix(Address{Socket: "alloc/a"}, taskfs.Self(), 0o666)
	testkit.Must(t, err)
	defer listener.Close()
	var found []string
	for _, dir := range []string{shared, outside} {
		entries, _ := os.ReadDir(dir)
		for _, entry := range entries {
			info, _ := entry.Info()
			found = append(found, fmt.Sprint(entry.Name(), " ", info.Mode()))
		}
	}
	if got, want := strings.Join(found, ", "), "a Srw-rw-rw-, tmp Lrwxrwxrwx, victim -rw-------"; got != want {
		t.Errorf("found %s, want %s", got, want)
	}
}
