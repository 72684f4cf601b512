package protocol

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/jsonsock"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/syserr"
)

// Dir is one start's private directory in state_dir. Nothing in it is
// synced to disk, since nothing in it means anything after a reboot.
type Dir string

// The files in a Dir.
const (
	// RefFile is written before the shim learns what to run, so a directory
	// without one never had a process.
	RefFile    = "ref.json"
	TokenFile  = "token"
	SocketFile = "shim.sock"
	ExitFile   = "exit.json"
)

// StoredExit is the content of ExitFile.
type StoredExit struct {
	Version int   `json:"version"`
	Exit    *Exit `json:"exit"`
}

// Path returns the path of one of the files.
func (d Dir) Path(name string) string { return filepath.Join(string(d), name) }

// Write replaces a file in one step, and brings the directory back if someone
// has emptied state_dir.
func (d Dir) Write(name string, data []byte) error {
	if err := os.MkdirAll(string(d), 0o700); err != nil {
		return err
	}
	f, err := os.CreateTemp(string(d), name+".*")
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	if err = errors.Join(err, f.Close()); err != nil {
		return errors.Join(err, os.Remove(f.Name()))
	}
	return os.Rename(f.Name(), d.Path(name))
}

// WriteJSON is Write for a value.
func (d Dir) WriteJSON(name string, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return d.Write(name, append(data, '\n'))
}

// ReadJSON undoes WriteJSON.
func (d Dir) ReadJSON(name string, value any) error {
	data, err := os.ReadFile(d.Path(name))
	if err != nil {
		return err
	}
	return json.Unmarshal(data, value)
}

// ReadExit returns the result that the shim left, or nil if it left no whole
// one. An error means that there may be one, which cannot be read just now.
func (d Dir) ReadExit() (*Exit, error) {
	var stored StoredExit
	err := d.ReadJSON(ExitFile, &stored)
	if syserr.IsShortage(err) {
		return nil, err
	}
	if err != nil || stored.Exit == nil || stored.Exit.At.IsZero() {
		return nil, nil
	}
	return stored.Exit, nil
}

// Listen replaces the shim's socket.
func (d Dir) Listen() (*net.UnixListener, error) {
	listener, err := jsonsock.Listen(string(d), SocketFile)
	if err != nil {
		return nil, fmt.Errorf("listen in %s: %w", d, err)
	}
	return listener, nil
}

// Dial connects to the shim, and returns the token that it expects.
func (d Dir) Dial() (*jsonsock.Conn, string, error) {
	token, err := os.ReadFile(d.Path(TokenFile))
	if err != nil {
		return nil, "", err
	}
	c, err := jsonsock.Dial(string(d), SocketFile, MaxMessage)
	return c, string(token), err
}
