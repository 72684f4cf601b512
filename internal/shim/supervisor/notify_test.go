package supervisor

import (
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
)

// Package shim tests the supervisor with real processes.

func TestWhenAReloadSignalMayBeSent(t *testing.T) {
	for _, c := range []struct {
		sig      unix.Signal
		age      time.Duration
		prepared bool
		want     string
	}{
		{unix.SIGHUP, time.Second, true, "not yet ready"},
		{unix.SIGHUP, protocol.SettleTime, true, ""},
		{unix.SIGHUP, protocol.SettleTime, false, "not yet ready"},
		{unix.SIGHUP, handlerTimeout, false, "change_signal"},
		{unix.SIGWINCH, protocol.SettleTime, false, ""},
		{unix.SIGTERM, protocol.SettleTime, false, "not yet ready"},
		{unix.SIGTERM, handlerTimeout, false, ""},
	} {
		if err := mayNotify(c.sig, c.age, c.prepared); (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}
