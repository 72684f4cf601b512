// Package address defines where a proxy listens and where it finds its program: a
// TCP port, or a Unix socket inside the allocation.
package address

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"path"
	"strconv"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

const socketScheme = "unix://"

// Loopback is what a bare port means everywhere but on a listener for other hosts.
var Loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// ErrNotAddress is the error for text of no known form.
var ErrNotAddress = errors.New("is not an address")

// Address is a TCP port or a Unix socket. Its text is a stored format.
type Address struct {
	// IP is the zero value for every address of both families.
	IP   netip.Addr
	Port uint16
	// Socket is a path. After Locate it is relative to the task's directory, in
	// which "alloc" stands for the directory that the group shares.
	Socket string
}

// Parse reads a port, host:port, or unix:// and a path. A bare port gets bareIP.
func Parse(text string, bareIP netip.Addr) (Address, error) {
	if socket, ok := strings.CutPrefix(text, socketScheme); ok && socket != "" {
		return Address{Socket: path.Clean(socket)}, nil
	}
	a := Address{IP: bareIP}
	host, port, err := net.SplitHostPort(text)
	switch {
	case err != nil:
		port, err = text, nil
	case strings.EqualFold(host, "localhost"):
		a.IP = Loopback
	case host != "":
		a.IP, err = netip.ParseAddr(host)
	}
	number, portErr := strconv.ParseUint(port, 10, 16)
	switch {
	case strings.Contains(text, "${"):
		return Address{}, errfix.With(fmt.Errorf("%.128q holds a variable that Nomad did not fill in", text), "check the port's label in the group's network block")
	case err != nil || portErr != nil || number == 0 || a.IP.Zone() != "":
		return Address{}, errfix.With(fmt.Errorf("%.128q %w", text, ErrNotAddress),
			`write a port, an IP address and a port such as "127.0.0.1:8080", or a socket such as "unix://alloc/tmp/app.sock"`)
	}
	if a.IP, a.Port = a.IP.Unmap(), uint16(number); a.IP == netip.IPv6Unspecified() {
		a.IP = netip.Addr{}
	}
	return a, nil
}

func (a Address) String() string {
	switch {
	case a.IsSocket():
		return socketScheme + a.Socket
	case a.IP.IsValid():
		return netip.AddrPortFrom(a.IP, a.Port).String()
	default:
		return ":" + strconv.Itoa(int(a.Port))
	}
}

// MarshalText implements encoding.TextMarshaler.
func (a Address) MarshalText() ([]byte, error) { return []byte(a.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (a *Address) UnmarshalText(text []byte) (err error) {
	*a, err = Parse(string(text), netip.Addr{})
	return err
}

// IsSocket reports whether a is a Unix socket.
func (a Address) IsSocket() bool { return a.Socket != "" }

// IsLocal reports whether only this host, or this network namespace, can reach a.
func (a Address) IsLocal() bool { return a.IsSocket() || a.IP.IsLoopback() }

// Overlaps reports whether a listener on one would take connections meant for the other.
func (a Address) Overlaps(b Address) bool {
	covers := func(wide, narrow netip.Addr) bool { return !wide.IsValid() || wide.IsUnspecified() && narrow.Is4() }
	return a.Socket == b.Socket && a.Port == b.Port && (a.IP == b.IP || covers(a.IP, b.IP) || covers(b.IP, a.IP))
}

// Allocation says how a job may spell the directories of its task.
type Allocation struct {
	// Dir holds the task's directory, named Task, and the shared "alloc".
	Dir  string `json:"dir"`
	Task string `json:"task"`
	// MountDir is where the task's variables say that its directory is. A job can
	// forge it, and gains nothing: the result is in its own directories either way.
	MountDir string `json:"mount_dir,omitempty"`
}

// Locate makes a socket's path relative. It takes the path as the host, the task or
// a container sees it.
func (in Allocation) Locate(a Address) (Address, error) {
	if !a.IsSocket() {
		return a, nil
	}
	for _, prefix := range []string{path.Join(in.Dir, in.Task), in.Dir, in.MountDir, "..", "", "."} {
		relative, ok := strings.CutPrefix(a.Socket, prefix+"/")
		if !ok && prefix != "." {
			continue
		}
		switch top, rest, _ := strings.Cut(relative, "/"); {
		case rest == "":
		case top == "alloc", top == "secrets", top == "local", top == "tmp" && prefix != "":
			return Address{Socket: relative}, nil
		}
	}
	return Address{}, errfix.With(fmt.Errorf("%.256q is not inside the allocation", a), `use a path such as "unix://alloc/tmp/app.sock"`)
}

// CheckBindable refuses a located socket in a directory where Nomad cannot cope with one.
func (a Address) CheckBindable() error {
	for _, dir := range []string{"local/", "alloc/data/", "alloc/logs/", "secrets/tls/"} {
		if strings.HasPrefix(a.Socket+"/", dir) {
			return errfix.With(errors.New("a socket cannot be made in "+dir), "put it in alloc/tmp/")
		}
	}
	return nil
}
