package shim

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/jsonsock"
)

// maxReport bounds what is read from a proxy, which is not trusted.
const maxReport = 256 << 10

type (
	// ProxyConfig is what a task's proxy should serve.
	ProxyConfig = protocol.ProxyConfig
	// Listener is a socket that the shim holds for the proxy.
	Listener = protocol.Listener
)

// SnapshotFile returns a file for ProxyConfig. It is in memory and has no name, and
// the proxy cannot change it for its successors.
func SnapshotFile(snapshot any) (*os.File, error) {
	fd, err := unix.MemfdCreate("snapshot", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("make a file for the proxy's snapshot: %w", err)
	}
	f := os.NewFile(uintptr(fd), "snapshot")
	if err = json.NewEncoder(f).Encode(snapshot); err == nil {
		_, err = unix.FcntlInt(f.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_WRITE|unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("write the proxy's snapshot: %w", err), f.Close())
	}
	return f, nil
}

// ConfigureProxy returns once the proxy has the snapshot, and decodes its report. If a
// listener cannot be opened it fails, but the rest is in force.
func (p *Process) ConfigureProxy(ctx context.Context, config ProxyConfig, report any) error {
	return p.askProxy(ctx, protocol.Request{Operation: protocol.OpConfigureProxy, Listeners: config.Listeners}, report, config.Snapshot)
}

// ProxyReport decodes the proxy's report.
func (p *Process) ProxyReport(ctx context.Context, report any) error {
	return p.askProxy(ctx, protocol.Request{Operation: protocol.OpProxyReport}, report)
}

func (p *Process) askProxy(ctx context.Context, req protocol.Request, report any, files ...*os.File) error {
	ctx, cancel := context.WithTimeout(ctx, proc.Timeout)
	defer cancel()
	answer, theirs, err := jsonsock.Pair(maxReport)
	if err != nil {
		return err
	}
	defer answer.Close()
	e, err := p.open(ctx, req, append(files, theirs)...)
	jsonsock.CloseFiles(theirs)
	if err != nil {
		return err
	}
	_, shimErr := e.next()
	e.close()
	defer context.AfterFunc(ctx, func() { _ = answer.SetDeadline(time.Now()) })()
	if err = answer.Receive(report); err != nil {
		err = errors.New("the proxy did not answer")
	}
	return cmp.Or(shimErr, err)
}
