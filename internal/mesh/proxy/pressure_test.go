package proxy

import (
	"context"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// unread is a carrier of both ends of a connection that nobody reads.
type unread struct {
	ends    []*socket
	wasShed context.Context
	cancel  context.CancelFunc
}

func (u *unread) sockets() []*socket { return u.ends }
func (u *unread) shed()              { u.cancel() }

// newUnread returns a carrier that holds at least so many bytes, in a proxy of 32 MB that uses usedMB.
func newUnread(t *testing.T, held int64, usedMB int) (*pressure, *unread) {
	listener := testkit.Listen(t)
	sender, err := net.Dial("tcp", listener.Addr().String())
	testkit.Must(t, err)
	receiver, err := listener.Accept()
	testkit.Must(t, err)
	t.Cleanup(func() { _, _ = sender.Close(), receiver.Close() })
	u := &unread{ends: []*socket{{streamConn: sender.(streamConn)}, {streamConn: receiver.(streamConn)}}}
	u.wasShed, u.cancel = context.WithCancel(context.Background())
	testkit.Must(t, sender.SetWriteDeadline(time.Now().Add(time.Minute)))
	for kernelMemory(u) < held {
		_, err := sender.Write(make([]byte, recordSize))
		testkit.Must(t, err)
	}

	current, stat := fmt.Sprintln(usedMB<<20), fmt.Sprintf("anon %d\nsock %d\n", 12<<20, (usedMB-12)<<20)
	p := &pressure{
		current: strings.NewReader(current), stat: strings.NewReader(stat), limit: 32 << 20, margin: 8 << 20,
		carriers: map[carrier]struct{}{u: {}},
	}
	p.dueAt.Store(new(time.Now()))
	return p, u
}

func TestBacklogGivesWayWhileAMeasurementIsHeldUp(t *testing.T) {
	t.Parallel()
	p, u := newUnread(t, 2*backlog, 29)
	p.measuring.Lock()
	defer p.measuring.Unlock()
	go p.measureIfDue(u)
	select {
	case <-u.wasShed.Done():
	case <-time.After(10 * time.Second):
		t.Error("the connection was kept")
	}
}

func TestOnlyABacklogDeepInTheMarginGivesWay(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		held   int64
		usedMB int
	}{"a connection that keeps up": {recordSize, 31}, "half the margin left": {2 * backlog, 28}} {
		p, u := newUnread(t, c.held, c.usedMB)
		if p.giveWay(u); u.wasShed.Err() != nil {
			t.Errorf("%s: the connection was closed", name)
		}
	}
}
