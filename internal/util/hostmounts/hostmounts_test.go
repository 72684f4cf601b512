package hostmounts

import (
	"io"
	"io/fs"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestCallersShareAReadingOfTheMountsThatBeginsAfterThem(t *testing.T) {
	t.Parallel()
	const first = `21 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw
22 21 8:1 /data/a/web /mounts/a-web rw shared:1 - ext4 /dev/sda1 rw
23 22 8:1 /data/a/alloc /mounts/a-web/alloc rw shared:1 - ext4 /dev/sda1 rw
24 21 8:1 /data/a/web/local /deeper rw - ext4 /dev/sda1 rw
`
	const second = first + `25 21 8:1 /data/b\040c/web /my\040mounts/b\134 rw - ext4 /dev/sda1 rw
26 21 8:1 /data/d/web//deleted /mounts/d-web rw - ext4 /dev/sda1 rw
`
	opened, lists := make(chan struct{}), make(chan string)
	f := finder{open: func() (io.ReadCloser, error) {
		opened <- struct{}{}
		return io.NopCloser(strings.NewReader(<-lists)), nil
	}}
	want := func(await func() ([]string, error), points string) {
		t.Helper()
		got, err := await()
		testkit.Must(t, err)
		if strings.Join(got, ",") != points {
			t.Errorf("the mount points are %q, want %q", got, points)
		}
	}

	a := f.find("/data/a")
	<-opened
	b, d, none := f.find("/data/b c/"), f.find("/data/d"), f.find("/data/e")
	lists <- first
	<-opened
	lists <- second
	want(a, "/mounts/a-web,/mounts/a-web/alloc")
	want(b, `/my mounts/b\`)
	want(d, "/mounts/d-web")
	want(none, "")
}

func TestMountsThatCannotBeListedAreAnError(t *testing.T) {
	t.Parallel()
	f := finder{open: func() (io.ReadCloser, error) { return nil, fs.ErrPermission }}
	for range 2 {
		if _, err := f.find("/data/a")(); err == nil {
			t.Error("got no error")
		}
	}
}
