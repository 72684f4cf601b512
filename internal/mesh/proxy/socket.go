package proxy

import (
	"errors"
	"io"
	"net"
	"syscall"
	"time"
	"unsafe"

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
)

// streamConn is a TCP or a Unix connection.
type streamConn interface {
	net.Conn
	syscall.Conn
	CloseWrite() error
	SetReadBuffer(int) error
}

// socket is one connection of the proxy's, beneath any TLS.
type socket struct {
	streamConn

	// records is set for a socket that carries TLS.
	records *recordReader
	// impatient makes Read return EAGAIN in place of waiting. It belongs to the reader.
	impatient bool
	receiver  receiver
	pressure  *pressure
}

func (s *server) newSocket(conn net.Conn) *socket {
	k := &socket{streamConn: conn.(streamConn), pressure: s.pressure}
	k.receiver.attach(k.streamConn)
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
	var from io.Reader = k.streamConn
	if k.impatient {
		from = &k.receiver
	}
	if k.records == nil {
		return from.Read(data)
	}
	if !k.records.established {
		// Callers send as soon as their half is done, and a run of handshakes would leave that unmeasured.
		defer k.pressure.notice(nil)
	}
	return k.records.read(from, data)
}

func (k *socket) readNow(data []byte) (int, error) { return k.receiver.Read(data) }
func (k *socket) awaitData()                       { k.receiver.await() }

// cork holds back packets that are not full. A failure only costs speed.
func (k *socket) cork(on int) {
	jsonsock.WithDescriptor(k, func(fd int) { _ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_CORK, on) })
}

func (k *socket) base() *socket { return k }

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

// isQuiet reports whether nothing waits to be read, not even the end.
func (k *socket) isQuiet() (quiet bool) {
	jsonsock.WithDescriptor(k, func(fd int) {
		_, _, err := unix.Recvfrom(fd, make([]byte, 1), unix.MSG_PEEK|unix.MSG_DONTWAIT)
		quiet = errors.Is(err, unix.EAGAIN)
	})
	return quiet
}

// kernelMemory returns what the kernel holds for the socket, or 0 if that is closed.
func (k *socket) kernelMemory() int64 {
	var info [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(info))
	jsonsock.WithDescriptor(k, func(fd int) {
		_, _, _ = unix.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_MEMINFO, uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	})
	return int64(info[unix.SK_MEMINFO_RMEM_ALLOC]) + int64(max(info[unix.SK_MEMINFO_WMEM_ALLOC], info[unix.SK_MEMINFO_WMEM_QUEUED]))
}

// disconnect resets a TCP connection and frees its buffers at once. Close would first
// wait for the goroutines that use it.
func (k *socket) disconnect() {
	nowhere := unix.RawSockaddr{Family: unix.AF_UNSPEC}
	jsonsock.WithDescriptor(k, func(fd int) {
		_, _, _ = unix.RawSyscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere))
	})
}
