package shim

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strconv"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/syserr"
)

// directory is one start's private directory in state_dir. Nothing in it is
// synced to disk, since nothing in it means anything after a reboot.
type directory string

const (
	// refFile is written before the shim learns what to run, so a directory
	// without one never had a process.
	refFile        = "ref.json"
	tokenFile      = "token"
	socketFile     = "shim.sock"
	exitFile       = "exit.json"
	reloadFile     = "reload.json"
	resolvConfFile = "resolv.conf"
)

// storedExit is the content of exitFile.
type storedExit struct {
	Version int   `json:"version"`
	Exit    *Exit `json:"exit"`
}

func (d directory) path(name string) string { return filepath.Join(string(d), name) }

// write replaces a file in one step, and brings the directory back if someone
// has emptied state_dir.
func (d directory) write(name string, data []byte) error {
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
	return os.Rename(f.Name(), d.path(name))
}

func (d directory) writeJSON(name string, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return d.write(name, append(data, '\n'))
}

func (d directory) readJSON(name string, value any) error {
	data, err := os.ReadFile(d.path(name))
	if err != nil {
		return err
	}
	return json.Unmarshal(data, value)
}

// readExit returns the result that the shim left, or nil if it left no whole
// one. An error means that there may be one, which cannot be read just now.
func (d directory) readExit() (*Exit, error) {
	var stored storedExit
	err := d.readJSON(exitFile, &stored)
	if syserr.IsShortage(err) {
		return nil, err
	}
	if err != nil || stored.Exit == nil || stored.Exit.At.IsZero() {
		return nil, nil
	}
	return stored.Exit, nil
}

// withSocket gives f an address for the socket that fits the kernel's 108
// bytes, however long the directory's path is.
func (d directory) withSocket(f func(*net.UnixAddr) error) error {
	dir, err := os.Open(string(d))
	if err != nil {
		return err
	}
	defer dir.Close()
	return f(&net.UnixAddr{Net: "unix", Name: "/proc/self/fd/" + strconv.Itoa(int(dir.Fd())) + "/" + socketFile})
}

func (d directory) listen() (listener *net.UnixListener, err error) {
	if err := os.Remove(d.path(socketFile)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	err = d.withSocket(func(address *net.UnixAddr) (err error) {
		listener, err = net.ListenUnix("unix", address)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("listen in %s: %w", d, err)
	}
	listener.SetUnlinkOnClose(false) // the address no longer leads there
	return listener, nil
}

// dial connects to the shim, and returns the token that it expects.
func (d directory) dial() (*conn, string, error) {
	token, err := os.ReadFile(d.path(tokenFile))
	if err != nil {
		return nil, "", err
	}
	c := &conn{}
	err = d.withSocket(func(address *net.UnixAddr) (err error) {
		c.UnixConn, err = net.DialUnix("unix", nil, address)
		return err
	})
	return c, string(token), err
}
