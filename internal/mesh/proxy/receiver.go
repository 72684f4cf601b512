package proxy

import (
	"errors"
	"io"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// receiver parts waiting for data from reading it, so that an idle connection needs no
// buffer. One goroutine uses it. It keeps its arguments, since closures would allocate.
type receiver struct {
	raw        syscall.RawConn
	read, peek func(fd uintptr) bool

	data  []byte
	n     int
	err   error
	woken bool
}

func (r *receiver) attach(conn syscall.Conn) {
	r.raw, _ = conn.SyscallConn() // it fails only for a nil connection
	r.read, r.peek = r.readOnce, r.peekOnce
}

// Read returns EAGAIN if there is no data.
func (r *receiver) Read(data []byte) (int, error) {
	r.data = data
	err := r.raw.Read(r.read)
	switch r.data = nil; {
	case err != nil:
		return 0, err
	case errors.Is(r.err, unix.EAGAIN):
		return 0, r.err
	case r.err != nil:
		return 0, os.NewSyscallError("read", r.err)
	case r.n == 0:
		return 0, io.EOF
	}
	return r.n, nil
}

func (r *receiver) readOnce(fd uintptr) bool {
	r.n, r.err = unix.Read(int(fd), r.data)
	return true
}

// await returns when a read may have something to report, be that an error.
func (r *receiver) await() {
	r.woken = false
	_ = r.raw.Read(r.peek)
}

// peekOnce polls, since a peek with recv would take a pending error away from the read.
func (r *receiver) peekOnce(fd uintptr) (ready bool) {
	if r.woken {
		return true
	}
	r.woken = true
	var now unix.Timespec
	poll := unix.PollFd{Fd: int32(fd), Events: unix.POLLIN}
	n, _, _ := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&poll)), 1, uintptr(unsafe.Pointer(&now)), 0, 0, 0)
	return n != 0
}
