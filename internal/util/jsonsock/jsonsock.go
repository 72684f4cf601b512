// Package jsonsock exchanges lines of JSON, and file descriptors along with them,
// over Unix sockets.
package jsonsock

import (
	"encoding/json"
	"errors"
	"io"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// maxFiles is enough for a command's input, output and error.
const maxFiles = 3

// ErrTooLarge is for a message over the connection's limit.
var ErrTooLarge = errors.New("message too large")

// Conn is one end of a connection.
type Conn struct {
	*net.UnixConn

	limit   int64
	limited io.LimitedReader
	decoder *json.Decoder
	// files holds the descriptors that have arrived and are not yet taken.
	files []*os.File
}

// New returns a connection that receives messages of up to limit bytes.
func New(socket *net.UnixConn, limit int64) *Conn {
	c := &Conn{UnixConn: socket, limit: limit}
	c.limited.R, c.decoder = c, json.NewDecoder(&c.limited)
	return c
}

// FromFile is New for a connected socket's file, which it closes.
func FromFile(f *os.File, limit int64) (*Conn, error) {
	defer f.Close()
	c, err := net.FileConn(f)
	if err != nil {
		return nil, err
	}
	socket, ok := c.(*net.UnixConn)
	if !ok {
		return nil, errors.Join(errors.New("not a Unix socket"), c.Close())
	}
	return New(socket, limit), nil
}

// Pair returns a connection, and its other end for another process.
func Pair(limit int64) (ours *Conn, theirs *os.File, err error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	theirs = os.NewFile(uintptr(pair[1]), "socket")
	if ours, err = FromFile(os.NewFile(uintptr(pair[0]), "socket"), limit); err != nil {
		return nil, nil, errors.Join(err, theirs.Close())
	}
	return ours, theirs, nil
}

// Send writes one message.
func (c *Conn) Send(message any, files ...*os.File) error {
	line, err := json.Marshal(message)
	if err != nil {
		return err
	}
	line = append(line, '\n')
	var rights []byte
	if len(files) > 0 {
		fds := make([]int, len(files))
		for i, f := range files {
			fds[i] = int(f.Fd())
		}
		rights = unix.UnixRights(fds...)
	}
	n, _, err := c.WriteMsgUnix(line, rights, nil)
	if err == nil && n < len(line) {
		_, err = c.Write(line[n:])
	}
	return err
}

// Receive reads one message. It returns io.EOF if the peer closes before its end.
func (c *Conn) Receive(message any) error {
	c.limited.N = c.limit
	switch err := c.decoder.Decode(message); {
	case err != nil && c.limited.N <= 0:
		return ErrTooLarge
	case errors.Is(err, io.ErrUnexpectedEOF):
		return io.EOF
	default:
		return err
	}
}

// Read keeps the descriptors that arrive with the data, for TakeFiles.
func (c *Conn) Read(data []byte) (int, error) {
	control := make([]byte, unix.CmsgSpace(4*maxFiles))
	n, controlLen, _, _, err := c.ReadMsgUnix(data, control)
	if errors.Is(err, io.EOF) {
		return 0, io.EOF
	} else if err != nil {
		return 0, err
	}
	messages, _ := unix.ParseSocketControlMessage(control[:controlLen]) // the kernel wrote it
	for _, m := range messages {
		fds, _ := unix.ParseUnixRights(&m)
		for _, fd := range fds {
			c.files = append(c.files, os.NewFile(uintptr(fd), "received"))
		}
	}
	if len(c.files) > maxFiles {
		return 0, ErrTooLarge
	}
	return n, nil
}

// TakeFiles returns the descriptors that have arrived. The caller closes them.
func (c *Conn) TakeFiles() []*os.File {
	files := c.files
	c.files = nil
	return files
}

// AwaitClose discards what arrives until either side closes the connection.
func (c *Conn) AwaitClose() {
	for buffer, err := make([]byte, 64), error(nil); err == nil; {
		_, err = c.UnixConn.Read(buffer)
	}
}

// PeerClosed reports, without waiting, whether the other side has closed.
func (c *Conn) PeerClosed() bool {
	closed := true
	WithDescriptor(c, func(fd int) {
		n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}, 0)
		closed = n > 0
	})
	return closed
}

// CloseFiles closes pipes and terminals, which hold no unwritten data.
func CloseFiles(files ...*os.File) {
	for _, f := range files {
		_ = f.Close()
	}
}

// Peer returns the process that connected to the other end of a Unix socket.
func Peer(conn syscall.Conn) (peer *unix.Ucred, err error) {
	err = net.ErrClosed
	WithDescriptor(conn, func(fd int) { peer, err = unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED) })
	return peer, err
}

// WithDescriptor calls use unless f is closed. Unlike Fd, it leaves f non-blocking.
func WithDescriptor(f syscall.Conn, use func(fd int)) {
	if raw, err := f.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { use(int(fd)) })
	}
}
