package shim

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

// protocolVersion covers the messages below and the files in a shim's
// directory. Shims outlive upgrades and rollbacks, so:
//
//   - Both sides ignore fields that they do not know. A new optional field
//     needs no new version.
//   - A shim answers every version up to its own, and a plugin sends none above
//     Ref.Protocol.
//   - The fixtures in testdata/v1 never change.
//
// A connection carries one request and its reply, each a line of JSON. An exec
// gets a second reply when its command ends, and ends if the connection does.
const protocolVersion = 1

type operation string

const (
	opWait    operation = "wait"
	opSignal  operation = "signal"
	opNotify  operation = "notify"
	opStop    operation = "stop"
	opRestart operation = "restart"
	opExec    operation = "exec"
)

type request struct {
	Version int `json:"version"`
	// Token proves that the caller can read the shim's directory. Landlock lets
	// a task that runs as the client's own user connect, but not read.
	Token     string         `json:"token"`
	Operation operation      `json:"op"`
	Signal    syscall.Signal `json:"signal,omitempty"`
	Timeout   time.Duration  `json:"timeout_ns,omitempty"`
	Command   []string       `json:"command,omitempty"`
	// Env changes variables for every process that the shim starts from now on.
	Env map[string]string `json:"env,omitempty"`
	// Without TTY an exec brings three descriptors. With it, the reply brings one.
	TTY    bool `json:"tty,omitempty"`
	Height int  `json:"height,omitempty"`
	Width  int  `json:"width,omitempty"`
}

type reply struct {
	Error string `json:"error,omitempty"`
	Code  string `json:"code,omitempty"`
	Exit  *Exit  `json:"exit,omitempty"`
}

const (
	codeNotRunning = "not_running"
	codeNotReady   = "not_ready"
	codeJobError   = "job_error"
)

func replyFor(err error) reply {
	switch _, isJobs := errors.AsType[*JobError](err); {
	case err == nil:
		return reply{}
	case isJobs:
		return reply{Error: err.Error(), Code: codeJobError}
	case errors.Is(err, ErrNotRunning):
		return reply{Error: err.Error(), Code: codeNotRunning}
	case errors.Is(err, wait.ErrNotReady):
		return reply{Error: err.Error(), Code: codeNotReady}
	default:
		return reply{Error: err.Error()}
	}
}

func (r reply) err() error {
	switch {
	case r.Code == codeNotRunning:
		return ErrNotRunning
	case r.Code == codeNotReady:
		return wait.ErrNotReady
	case r.Code == codeJobError:
		return &JobError{Err: errors.New(r.Error)}
	case r.Error != "":
		return errors.New(r.Error)
	default:
		return nil
	}
}

const (
	// maxMessage is beyond what the kernel takes as arguments and environment.
	maxMessage = 8 << 20
	maxFiles   = 3
)

// conn exchanges messages, and descriptors along with them.
type conn struct {
	*net.UnixConn
	unread []byte
	// files holds the descriptors that arrived and are not yet taken.
	files []*os.File
}

// connFromFile takes over a connected socket.
func connFromFile(f *os.File) (*conn, error) {
	defer f.Close()
	c, err := net.FileConn(f)
	if err != nil {
		return nil, err
	}
	unixConn, ok := c.(*net.UnixConn)
	if !ok {
		return nil, errors.Join(errors.New("not a Unix socket"), c.Close())
	}
	return &conn{UnixConn: unixConn}, nil
}

func (c *conn) send(message any, files ...*os.File) error {
	line, err := json.Marshal(message)
	if err != nil {
		return err
	}
	if len(line) >= maxMessage {
		return &JobError{Err: fmt.Errorf("the command and its environment exceed %d MiB", maxMessage>>20)}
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

func (c *conn) receive(message any) error {
	chunk, control := make([]byte, 2048), make([]byte, unix.CmsgSpace(4*maxFiles))
	end := bytes.IndexByte(c.unread, '\n')
	for end < 0 {
		n, controlLen, _, _, err := c.ReadMsgUnix(chunk, control)
		if err != nil {
			return err
		}
		c.keepFiles(control[:controlLen])
		if i := bytes.IndexByte(chunk[:n], '\n'); i >= 0 {
			end = len(c.unread) + i
		}
		c.unread = append(c.unread, chunk[:n]...)
		if len(c.unread) > maxMessage || len(c.files) > maxFiles {
			return errors.New("message too large")
		}
	}
	line := c.unread[:end]
	c.unread = bytes.Clone(c.unread[end+1:])
	return json.Unmarshal(line, message)
}

func (c *conn) keepFiles(control []byte) {
	messages, _ := unix.ParseSocketControlMessage(control) // the kernel wrote it
	for _, m := range messages {
		fds, _ := unix.ParseUnixRights(&m)
		for _, fd := range fds {
			c.files = append(c.files, os.NewFile(uintptr(fd), "received"))
		}
	}
}

func (c *conn) takeFiles() []*os.File {
	files := c.files
	c.files = nil
	return files
}

// closeAll closes pipes and terminals, which hold no unwritten data.
func closeAll(files ...*os.File) {
	for _, f := range files {
		_ = f.Close()
	}
}
