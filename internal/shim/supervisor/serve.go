package supervisor

import (
	"crypto/subtle"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/jsonsock"
)

// call is an authenticated request, with the descriptors that came with it.
type call struct {
	protocol.Request
	conn  *jsonsock.Conn
	files []*os.File
}

// publish puts the shim's socket and token in its directory.
func (s *supervisor) publish() error {
	if err := s.dir.Write(protocol.TokenFile, []byte(s.token)); err != nil {
		return err
	}
	if _, err := os.Lstat(s.dir.Path(protocol.RefFile)); err != nil {
		if err := s.dir.WriteJSON(protocol.RefFile, s.ref); err != nil {
			return err
		}
	}
	if _, err := os.Lstat(s.dir.Path(protocol.SocketFile)); err == nil && s.listener != nil {
		return nil // closing it would drop the callers in its queue
	}
	listener, err := s.dir.Listen()
	if err != nil {
		return err
	}
	if s.listener != nil {
		_ = s.listener.Close() // nobody can reach it
	}
	s.listener = listener
	go jsonsock.Accept(listener, protocol.MaxMessage, func(c *jsonsock.Conn) { go s.serveConn(c) })
	return nil
}

// serveConn passes a connection's request, and later its end, to the supervisor.
func (s *supervisor) serveConn(c *jsonsock.Conn) {
	defer c.Close()
	var req protocol.Request
	err := c.Receive(&req)
	files := c.TakeFiles()
	switch {
	case err != nil:
	case subtle.ConstantTimeCompare([]byte(req.Token), []byte(s.token)) != 1:
		err = errors.New("wrong token for this shim")
	case req.Version < 1 || req.Version > protocol.Version:
		err = fmt.Errorf("this shim speaks protocol versions up to %d, not %d", protocol.Version, req.Version)
	}
	if err != nil {
		jsonsock.CloseFiles(files...)
		answer(c, protocol.ReplyFor(err))
		return
	}
	s.calls <- call{req, c, files}
	c.AwaitClose()
	s.hangUps <- c
}

// answer never blocks, as replies are far smaller than a socket's buffer. If
// it fails, the caller has gone.
func answer(c *jsonsock.Conn, r protocol.Reply, files ...*os.File) { _ = c.Send(r, files...) }

func (s *supervisor) handle(c call) {
	defer jsonsock.CloseFiles(c.files...)
	s.setEnv(c.Env)
	var err error
	switch c.Operation {
	case protocol.OpWait:
		s.waiting = append(s.waiting, c.conn)
		return
	case protocol.OpRestart:
		if err = s.beginRestart(c); err == nil {
			return
		}
	case protocol.OpExec:
		if err = s.exec(c); err == nil {
			return
		}
	case protocol.OpStop:
		s.stop(c.Signal, c.Timeout)
	case protocol.OpConfigureProxy:
		err = s.proxy.configure(c)
	case protocol.OpProxyReport:
		err = s.proxy.report(c)
	case protocol.OpSignal:
		err = s.signal(c.Signal)
	case protocol.OpNotify:
		err = s.notify(c.Signal)
	default:
		err = fmt.Errorf("this shim does not know the operation %q", c.Operation)
	}
	answer(c.conn, protocol.ReplyFor(err))
}

func (s *supervisor) setEnv(changes map[string]string) {
	for name, value := range changes {
		// A copy, since a lookup that was abandoned may still read the old one.
		s.command.Env = slices.DeleteFunc(slices.Clone(s.command.Env), func(v string) bool { return strings.HasPrefix(v, name+"=") })
		s.command.Env = append(s.command.Env, name+"="+value)
	}
}

func (s *supervisor) hangUp(c *jsonsock.Conn) {
	s.waiting = slices.DeleteFunc(s.waiting, func(other *jsonsock.Conn) bool { return other == c })
	for pid, running := range s.sessions {
		if running.owner == c {
			s.endSession(pid, running.mark)
		}
	}
}

// exec starts a session, and answers for it unless it returns an error.
func (s *supervisor) exec(c call) error {
	if !s.hasProgram() {
		return errors.New("the task is only a proxy")
	}
	if s.pid == 0 {
		return protocol.ErrNotRunning
	}
	if c.conn.PeerClosed() {
		return errors.New("the caller has given up")
	}
	started := session{owner: c.conn}
	cmd := s.command
	cmd.Argv, cmd.Terminal, cmd.MakeExecutable = c.Command, c.TTY, false
	var forCaller []*os.File
	switch {
	case c.TTY:
		master, slave, err := s.sandbox.OpenTerminal(lookupTimeout)
		if err != nil {
			return err
		}
		defer jsonsock.CloseFiles(master, slave)
		if master, err = pollable(master); err != nil {
			return err
		}
		defer master.Close()
		if c.Height > 0 && c.Width > 0 {
			_ = pty.Setsize(slave, &pty.Winsize{Rows: uint16(min(c.Height, math.MaxUint16)), Cols: uint16(min(c.Width, math.MaxUint16))}) // it was just opened
		}
		cmd.Files, forCaller = [3]*os.File{slave, slave, slave}, []*os.File{master}
		if !slices.ContainsFunc(cmd.Env, func(v string) bool { return strings.HasPrefix(v, "TERM=") }) {
			cmd.Env = append(slices.Clone(cmd.Env), "TERM=xterm")
		}
	case len(c.files) == len(cmd.Files):
		s.marks++
		started.mark = sessionVariable + "=" + strconv.Itoa(s.marks)
		cmd.Files, cmd.Env = [3]*os.File(c.files), append(slices.Clip(cmd.Env), started.mark)
		for _, pipe := range c.files {
			if err := s.sandbox.ChownToTask(pipe); err != nil {
				return err
			}
		}
	default:
		return errors.New("an exec needs a terminal or three descriptors")
	}
	pid, err := s.sandbox.Start(cmd)
	if err != nil {
		return err
	}
	s.sessions[pid] = started
	answer(c.conn, protocol.Reply{}, forCaller...)
	return nil
}

// pollable returns a copy of f that is non-blocking and stays so when it is
// sent, so that the receiver can set deadlines on it.
func pollable(f *os.File) (*os.File, error) {
	fd, err := unix.FcntlInt(f.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), f.Name()), nil
}
