package testkit

import (
	"errors"
	"net"
	"syscall"
	"testing"
)

func TestClosedListenerKeepsItsPort(t *testing.T) {
	closed := Listen(t)
	Must(t, closed.Close())
	// The kernel picks among about 14,000 ports, so a free one would almost surely come up.
	for range 50_000 {
		other, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
		Must(t, err)
		if Must(t, other.Close()); other.Addr().String() == closed.Addr().String() {
			t.Fatal("the port was handed out again")
		}
	}
	if _, err := new(net.Dialer).DialContext(t.Context(), "tcp", closed.Addr().String()); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("a call got %v, want it refused", err)
	}
}
