// Package meshtest has the plain programs and the certificates with which tests
// exercise a proxy.
package meshtest

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// Timeout bounds each exchange.
const Timeout = 30 * time.Second

// Server is a program that runs within the test.
type Server struct {
	net.Listener

	// Accepted counts its connections, and Open those that have not ended.
	Accepted, Open atomic.Int64
}

// Serve calls handle for each connection, and closes that afterwards.
func Serve(listener net.Listener, handle func(net.Conn)) *Server {
	s := &Server{Listener: listener}
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			s.Accepted.Add(1)
			s.Open.Add(1)
			go func() {
				defer s.Open.Add(-1)
				defer conn.Close()
				handle(conn)
			}()
		}
	}()
	return s
}

// Greet answers each line with a name and that line, as example/plain does.
func Greet(name string) func(net.Conn) {
	return func(conn net.Conn) {
		for lines := bufio.NewScanner(conn); lines.Scan(); {
			fmt.Fprintf(conn, "%s: %s\n", name, lines.Text())
		}
	}
}

// Port returns the port of a TCP server.
func (s *Server) Port() int { return s.Addr().(*net.TCPAddr).Port }

// Ask sends a line to a server that greets, and returns the name that answered.
func Ask(conn net.Conn, line string) (name string, err error) {
	if err := conn.SetDeadline(time.Now().Add(Timeout)); err != nil {
		return "", err
	}
	if _, err := fmt.Fprintln(conn, line); err != nil {
		return "", err
	}
	reply, err := bufio.NewReader(conn).ReadString('\n')
	name, whole := strings.CutSuffix(reply, ": "+line+"\n")
	if err == nil && !whole {
		err = fmt.Errorf("the reply to %.40q was %.40q", line, reply)
	}
	return name, err
}

// A Dialer makes one connection.
type Dialer func() (net.Conn, error)

// TCP returns a dialer for an address.
func TCP(address string) Dialer {
	return func() (net.Conn, error) {
		return (&net.Dialer{Timeout: Timeout}).DialContext(context.Background(), "tcp", address)
	}
}

// Call is Ask on a connection of its own.
func (dial Dialer) Call() (name string, err error) {
	conn, err := dial()
	if err != nil {
		return "", err
	}
	defer conn.Close()
	return Ask(conn, "hello")
}

// Reaches returns an error unless a call is answered by name.
func (dial Dialer) Reaches(name string) error {
	got, err := dial.Call()
	if err == nil && got != name {
		err = fmt.Errorf("%s answered, want %s", got, name)
	}
	return err
}

// Open returns a connection that has been answered once, and ends with t.
func (dial Dialer) Open(t testkit.Cleaner) net.Conn {
	t.Helper()
	conn, err := dial()
	testkit.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	_, err = Ask(conn, "hello")
	testkit.Must(t, err)
	return conn
}

// Tally makes so many calls, and counts who answered.
func (dial Dialer) Tally(t testkit.Cleaner, calls int) map[string]int {
	t.Helper()
	answers := map[string]int{}
	for range calls {
		name, err := dial.Call()
		testkit.Must(t, err)
		answers[name]++
	}
	return answers
}
