package control

import (
	"context"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/probe"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/jsonsock"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/version"
)

const ioTimeout = 10 * time.Second

// A Renewer renews one task's certificate now. The message, or the error, is
// shown to the operator. ctx ends if the operator stops waiting.
type Renewer interface {
	Renew(ctx context.Context, allocID, task string) (message string, err error)
}

// A Prober calls a target as one task.
type Prober interface {
	Probe(ctx context.Context, as state.TaskID, target probe.Target) (probe.Report, error)
}

// Serve answers commands until ctx ends, and returns an error only if it cannot
// listen. stateDir must exist. Reports are given if r is a Reporter.
//
// The socket belongs to the plugin that started last. It is left in place on
// return, because by then it may be a successor's.
func Serve(ctx context.Context, stateDir string, r Renewer) error {
	listener, err := jsonsock.Listen(stateDir, socketName)
	if err != nil {
		return fmt.Errorf("listen for commands in %s: %w", stateDir, err)
	}
	var wg sync.WaitGroup
	defer wg.Wait()
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	jsonsock.Accept(listener, maxRequestBytes, func(conn *jsonsock.Conn) { wg.Go(func() { serveConn(ctx, conn, r) }) })
	return nil
}

func serveConn(ctx context.Context, conn *jsonsock.Conn, r Renewer) {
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
			conn.AwaitClose()
			cancel()
		})
		err = carryOut(ctx, req, r, &answer)
	}
	if err != nil {
		answer.Error = err.Error()
	}
	// A reply that cannot be written has no reader left to tell.
	_ = conn.SetWriteDeadline(time.Now().Add(ioTimeout))
	_ = conn.Send(answer)
}

func readRequest(conn *jsonsock.Conn) (request, error) {
	var req request
	if err := conn.SetReadDeadline(time.Now().Add(ioTimeout)); err != nil {
		return req, err
	}
	err := conn.Receive(&req)
	jsonsock.CloseFiles(conn.TakeFiles()...) // no request has any
	if err != nil {
		return req, fmt.Errorf("read the request: %w", err)
	}
	if err := checkPeer(conn); err != nil {
		return req, err
	}
	return req, conn.SetReadDeadline(time.Time{})
}

// checkPeer still holds if someone loosens the modes of state_dir.
func checkPeer(conn *jsonsock.Conn) error {
	peer, err := jsonsock.Peer(conn)
	if err != nil {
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
			if reporter, ok := r.(ProxyReporter); ok && req.WantProxies {
				answer.Proxies = reporter.ProxiesOf(ctx, req.AllocID)
			}
			return nil
		case opRenew:
			answer.Message, err = r.Renew(ctx, req.AllocID, req.Task)
			return err
		case opProbe:
			if prober, ok := r.(Prober); ok {
				answer.Probe, err = prober.Probe(ctx, state.TaskID{AllocID: req.AllocID, Task: req.Task}, req.Target)
				return err
			}
		}
	}
	return fmt.Errorf("the running plugin (%s) does not know request %q of version %d: restart the Nomad client so that it loads this build",
		version.String(), req.Operation, req.Version)
}
