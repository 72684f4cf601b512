package proxy

import (
	"errors"
	"net"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/jsonsock"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// maxUnsent keeps the kernel from queueing megabytes for a slow reader. It does
	// not limit what is in flight.
	maxUnsent = 32 << 10
	// flushTimeout is how long a broken connection's last bytes may take to leave.
	flushTimeout = 5 * time.Second
	// maxHandshake is room for a long chain of RSA certificates.
	maxHandshake = 32 << 10
)

var errLongHandshake = errors.New("its handshake is too long")

// streamConn is a TCP or a Unix connection.
type streamConn interface {
	net.Conn
	syscall.Conn
	CloseWrite() error
	SetReadBuffer(int) error
}

// socket is one of the two connections that a relay joins.
type socket struct {
	streamConn

	// handshaking limits what is read to maxHandshake bytes, which read counts.
	handshaking bool
	read        int
}

func (s *server) newSocket(conn net.Conn) *socket {
	k := &socket{streamConn: conn.(streamConn)}
	// These only save memory, so a failure is no reason to drop the connection.
	if _, isTCP := conn.(*net.TCPConn); isTCP {
		jsonsock.WithDescriptor(k, func(fd int) { _ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, maxUnsent) })
		if s.limits.receiveBuffer > 0 {
			_ = k.SetReadBuffer(s.limits.receiveBuffer / 2) // the kernel doubles it
		}
	}
	return k
}

func (k *socket) Read(data []byte) (int, error) {
	if !k.handshaking {
		return k.streamConn.Read(data)
	}
	if k.read > maxHandshake {
		return 0, errLongHandshake
	}
	n, err := k.streamConn.Read(data)
	k.read += n
	return n, err
}

// SetWriteDeadline does nothing. crypto/tls gives a half-close five seconds, which
// would break the end of a stream whose reader is slow.
func (*socket) SetWriteDeadline(time.Time) error { return nil }

// abort closes with a reset, so that the peer cannot take a broken stream for a whole one.
func (k *socket) abort() {
	if tcp, ok := k.streamConn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0) // it fails only if the socket is closed
	}
	_ = k.Close()
}

// flush waits until the peer has what was written, which abort would discard.
func (k *socket) flush() {
	wait.Poll(flushTimeout, func() bool {
		done := true
		jsonsock.WithDescriptor(k, func(fd int) {
			queued, _ := unix.IoctlGetInt(fd, unix.SIOCOUTQ)
			done = queued == 0
		})
		return done || k.wasReset()
	})
}

// wasReset is also true once both sides have sent a FIN, and for a Unix socket.
func (k *socket) wasReset() bool {
	reset := true
	jsonsock.WithDescriptor(k, func(fd int) {
		info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
		reset = err != nil || info.State == unix.BPF_TCP_CLOSE
	})
	return reset
}
