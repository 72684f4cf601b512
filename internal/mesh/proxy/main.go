// Package proxy is the process that carries a task's traffic. It serves the last
// snapshot that its shim passed on, holds no token, and needs nothing else to be up.
package proxy

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/jsonsock"
)

// IsProxy reports whether a process with these arguments should call Main.
func IsProxy(args []string) bool { return len(args) == 3 && args[1] == protocol.ProxyArgument }

// Main is the proxy. It returns when it has drained, or its shim has gone.
func Main() int {
	c, err := jsonsock.FromFile(os.NewFile(protocol.ProxyLinkFD, "shim"), protocol.MaxMessage)
	if err != nil {
		fmt.Fprintln(os.Stderr, "the plugin starts a proxy for each task that has one; it is not a command")
		return 2
	}
	if err := run(&link{Conn: c}); err != nil {
		fmt.Fprintf(os.Stderr, "%s: proxy: %v\n", nomad.PluginName, err)
		return 1
	}
	return 0
}

func run(shim *link) error {
	// ps would say "exe". This names the thread, which so early is still the main one.
	name := []byte("leaf-proxy\x00")
	_, _, _ = unix.RawSyscall(unix.SYS_PRCTL, unix.PR_SET_NAME, uintptr(unsafe.Pointer(&name[0])), 0)
	// The shim decides when this process ends.
	signal.Ignore(unix.SIGHUP, unix.SIGINT, unix.SIGTERM, unix.SIGQUIT, unix.SIGPIPE)
	start, memoryFiles, err := shim.next()
	if err == nil {
		err = confine(start.User)
	}
	if err != nil {
		return err
	}
	var files unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &files); err != nil {
		return err
	}
	limits := limitsFor(start.Memory, len(memoryFiles) > 0, files.Cur)
	debug.SetMemoryLimit(limits.goMemory)
	s := newServer(limits, os.Stderr, address.Dirs{
		Task: taskfs.PathFD{FD: protocol.ProxyTaskDirFD}, Shared: taskfs.PathFD{FD: protocol.ProxySharedDirFD, Path: "alloc"},
	})
	if s.restarts = start.Restarts; len(memoryFiles) > 0 {
		s.watchMemory(memoryFiles[0], memoryFiles[1], start.TaskMemory)
	}
	defer s.log.flush()

	go trimWhenQuiet()
	lost := make(chan error, 1)
	go func() { lost <- s.obey(shim) }()
	select {
	case <-s.drained:
		return nil
	case err := <-lost:
		return err
	}
}

// confine gives up root, and with it the last capabilities.
func confine(user *protocol.ProxyUser) error {
	if user != nil {
		groups := make([]int, len(user.Groups))
		for i, gid := range user.Groups {
			groups[i] = int(gid)
		}
		if err := errors.Join(syscall.Setgroups(groups), syscall.Setgid(int(user.GID)), syscall.Setuid(int(user.UID))); err != nil {
			return fmt.Errorf("become the task's user: %w", err)
		}
	}
	// The task's program has the same user.
	return os.NewSyscallError("prctl", unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0))
}

// link is the connection from the shim.
type link struct {
	*jsonsock.Conn

	// files may hold those of the next message, since one read can span two.
	files []*os.File
}

func (l *link) next() (message protocol.ProxyMessage, files []*os.File, err error) {
	if err := l.Receive(&message); err != nil {
		return message, nil, fmt.Errorf("hear from the shim: %w", err)
	}
	if l.files = append(l.files, l.TakeFiles()...); len(l.files) < message.Files {
		return message, nil, errors.New("out of file descriptors")
	}
	files, l.files = l.files[:message.Files], l.files[message.Files:]
	return message, files, nil
}

// obey carries out the shim's messages until it has gone.
func (s *server) obey(shim *link) error {
	for {
		message, files, err := shim.next()
		if err != nil {
			return err
		}
		switch message.Operation {
		case protocol.ProxyListen:
			if err := s.addListener(message.Address, files[0]); err != nil {
				return err
			}
		case protocol.ProxyApply:
			s.answer(files[1], s.applyFile(files[0]))
		case protocol.ProxyReport:
			s.answer(files[0], nil)
		case protocol.ProxyDrain:
			s.drain()
		}
		jsonsock.CloseFiles(files...)
	}
}

func (s *server) applyFile(f *os.File) error {
	var snapshot mesh.Snapshot
	// By offset, since the file's position is shared with the shim's copy.
	if err := json.NewDecoder(io.NewSectionReader(f, 0, maxSnapshot)).Decode(&snapshot); err != nil {
		return fmt.Errorf("read the snapshot: %w", err)
	}
	return s.apply(&snapshot)
}

func (s *server) answer(to *os.File, err error) {
	report := s.report()
	if err != nil {
		report.Error = err.Error()
	}
	// It fails only if whoever asked has given up.
	if c, err := jsonsock.FromFile(to, 0); err == nil {
		_ = c.SetWriteDeadline(time.Now().Add(time.Second))
		_ = c.Send(report)
		_ = c.Close()
	}
}
