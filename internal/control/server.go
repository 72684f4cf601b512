package control

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/version"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	ioTimeout        = 10 * time.Second
	acceptRetryDelay = 100 * time.Millisecond
)

// A Renewer renews one task's certificate now. The message, or the error, is
// shown to the operator. ctx ends if the operator stops waiting.
type Renewer interface {
	Renew(ctx context.Context, allocID, task string) (message string, err error)
}

// Serve answers commands until ctx ends, and returns an error only if it cannot
// listen. stateDir must exist. Reports are given if r is a Reporter.
//
// The socket belongs to the plugin that started last. It is left in place on
// return, because by then it may be a successor's.
func Serve(ctx context.Context, stateDir string, r Renewer) error {
	listener, err := listen(stateDir)
	if err != nil {
		return fmt.Errorf("listen for commands in %s: %w", stateDir, err)
	}
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() {
		<-ctx.Done()
		_ = listener.Close()
	})
	for {
		conn, err := listener.AcceptUnix()
		if err == nil {
			wg.Go(func() { serveConn(ctx, conn, r) })
		} else if !wait.Sleep(ctx, acceptRetryDelay) { // closed, or out of descriptors for now
			return nil
		}
	}
}

// listen binds a new socket and renames it over whatever was there.
func listen(stateDir string) (*net.UnixListener, error) {
	dir, err := openSocketDir(stateDir)
	if err != nil {
		return nil, err
	}
	defer dir.Close()

	fresh := dir.path("." + socketName + "." + rand.Text())
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: fresh, Net: "unix"})
	if err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false)
	if err = os.Chmod(fresh, 0o600); err == nil {
		err = os.Rename(fresh, dir.path(socketName))
	}
	if err != nil {
		return nil, errors.Join(err, os.Remove(fresh), listener.Close())
	}
	return listener, nil
}

func serveConn(ctx context.Context, conn *net.UnixConn, r Renewer) {
	var wg sync.WaitGroup
	defer wg.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	wg.Go(func() {
		<-ctx.Done()
		_ = conn.Close()
	})

	answer := reply{Version: protocolVersion, Build: version.String()}
	req, err := readRequest(conn)
	if err == nil {
		wg.Go(func() {
			_, _ = io.Copy(io.Discard, conn) // returns when the command hangs up
			cancel()
		})
		err = carryOut(ctx, req, r, &answer)
	}
	if err != nil {
		answer.Error = err.Error()
	}
	// A reply that cannot be written has no reader left to tell.
	_ = conn.SetWriteDeadline(time.Now().Add(ioTimeout))
	_ = json.NewEncoder(conn).Encode(answer)
}

func readRequest(conn *net.UnixConn) (request, error) {
	var req request
	if err := conn.SetReadDeadline(time.Now().Add(ioTimeout)); err != nil {
		return req, err
	}
	if err := json.NewDecoder(io.LimitReader(conn, maxRequestBytes)).Decode(&req); err != nil {
		return req, fmt.Errorf("read the request: %w", err)
	}
	if err := checkPeer(conn); err != nil {
		return req, err
	}
	return req, conn.SetReadDeadline(time.Time{})
}

// checkPeer still holds if someone loosens the modes of state_dir.
func checkPeer(conn *net.UnixConn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var peer *unix.Ucred
	var peerErr error
	err = raw.Control(func(fd uintptr) {
		peer, peerErr = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	})
	if err := errors.Join(err, peerErr); err != nil {
		return fmt.Errorf("identify the caller: %w", err)
	}
	if peer.Uid != 0 && int(peer.Uid) != os.Geteuid() {
		return fmt.Errorf("user %d may not control the plugin: run this as root or as the Nomad client's user", peer.Uid)
	}
	return nil
}

func carryOut(ctx context.Context, req request, r Renewer, answer *reply) (err error) {
	if req.Version == protocolVersion {
		switch req.Operation {
		case opPing:
			if reporter, ok := r.(Reporter); ok && req.WantReport {
				answer.Report = new(reporter.Report())
			}
			return nil
		case opRenew:
			answer.Message, err = r.Renew(ctx, req.AllocID, req.Task)
			return err
		}
	}
	return fmt.Errorf("the running plugin (%s) does not know request %q of version %d: restart the Nomad client so that it loads this build",
		version.String(), req.Operation, req.Version)
}
