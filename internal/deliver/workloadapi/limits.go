package workloadapi

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/jsonsock"
)

// The caller is a task, and the plugin serves every task of the node. These are for one socket.
const (
	maxConnections = 64
	maxStreams     = 8
	maxRequest     = 4 << 10

	// A caller gets no work done faster than it can connect and send. A call takes about 100 bytes.
	connectionsPerSecond      = 20
	bytesPerSecond, byteBurst = 8 << 10, 32 << 10

	handshakeTimeout = 5 * time.Second
	// writeTimeout starts once the kernel holds some fifty updates that a caller has not read.
	writeTimeout = 2 * time.Second
)

func serverLimits() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.MaxConcurrentStreams(maxStreams), grpc.MaxRecvMsgSize(maxRequest), grpc.MaxHeaderListSize(maxRequest),
		grpc.StaticStreamWindowSize(64 << 10), grpc.StaticConnWindowSize(64 << 10), grpc.ReadBufferSize(1 << 10), grpc.WriteBufferSize(4 << 10),
		grpc.ConnectionTimeout(handshakeTimeout),
		// The limit on bytes covers pings, so no client's keepalive need be refused.
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Millisecond, PermitWithoutStream: true}),
	}
}

// budget is what one task's callers may use. It outlasts a socket that the task removes.
type budget struct {
	accepts, bytes *rate.Limiter
	places         chan struct{}
}

func newBudget() *budget {
	return &budget{
		accepts: rate.NewLimiter(connectionsPerSecond, 2*maxConnections), bytes: rate.NewLimiter(bytesPerSecond, byteBurst),
		places: make(chan struct{}, maxConnections),
	}
}

// listener returns only the connections that may have the task's key, within its budget.
type listener struct {
	*net.UnixListener

	ctx    context.Context
	budget *budget
	uid    uint32
	// failed is set once it is no longer served.
	failed atomic.Bool
	// isTasks is as in Task.
	isTasks func(ctx context.Context, pid int) bool
}

func (l *listener) Accept() (net.Conn, error) {
	for {
		if err := l.budget.accepts.Wait(l.ctx); err != nil {
			return nil, err
		}
		accepted, err := l.AcceptUnix()
		if err != nil {
			return nil, err
		}
		if l.admits(accepted) {
			select {
			case l.budget.places <- struct{}{}:
				return l.newConn(accepted), nil
			default:
			}
		}
		_ = accepted.Close() // nothing was written
	}
}

// admits still holds if the task loosens the socket's mode.
func (l *listener) admits(accepted *net.UnixConn) bool {
	peer, err := jsonsock.Peer(accepted)
	return err == nil && peer.Uid == l.uid && (l.isTasks == nil || l.isTasks(l.ctx, int(peer.Pid)))
}

type conn struct {
	net.Conn

	listener *listener
	release  func()
}

func (l *listener) newConn(accepted net.Conn) *conn {
	// The server's Stop would wait for a caller that has yet to say anything.
	stop := context.AfterFunc(l.ctx, func() { _ = accepted.Close() })
	return &conn{Conn: accepted, listener: l, release: sync.OnceFunc(func() {
		stop()
		<-l.budget.places
	})}
}

func (c *conn) Read(data []byte) (int, error) {
	n, err := c.Conn.Read(data[:min(len(data), maxRequest)])
	if err == nil {
		err = c.listener.budget.bytes.WaitN(c.listener.ctx, n)
	}
	return n, err
}

// Write closes a connection that is not read, since gRPC would go on queueing for it.
func (c *conn) Write(data []byte) (int, error) {
	_ = c.SetWriteDeadline(time.Now().Add(writeTimeout)) // else the write fails too
	n, err := c.Conn.Write(data)
	if err != nil {
		_ = c.Close()
	}
	return n, err
}

func (c *conn) Close() error {
	defer c.release()
	return c.Conn.Close()
}
