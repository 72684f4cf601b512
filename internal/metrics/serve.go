package metrics

import (
	"context"
	"net"
	"net/http"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/net/netutil"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	listenRetryDelay = time.Second
	requestTimeout   = 10 * time.Second
	idleTimeout      = 2 * time.Minute
	// maxConnections keeps whoever can reach the port from using up the
	// descriptors that renewals need.
	maxConnections = 64
)

// Serve answers GET /metrics on address until ctx ends. If it cannot listen it
// logs that once and keeps trying, since the port's holder may be a previous
// plugin on its way out.
func (m *Metrics) Serve(ctx context.Context, address string, snapshot func() Snapshot, logger hclog.Logger) {
	for warned := false; ; warned = true {
		err := m.listenAndServe(ctx, address, snapshot, logger)
		if ctx.Err() != nil {
			return
		}
		if !warned {
			logger.Warn("cannot serve metrics, which affects no task; free the port or change metrics_address", "address", address, "error", err)
		}
		if !wait.Sleep(ctx, listenRetryDelay) {
			return
		}
	}
}

func (m *Metrics) listenAndServe(ctx context.Context, address string, snapshot func() Snapshot, logger hclog.Logger) error {
	var config net.ListenConfig
	listener, err := config.Listen(ctx, "tcp", address)
	if err != nil {
		return err
	}
	logger.Info("serving metrics", "address", listener.Addr().String())

	mux := http.NewServeMux()
	mux.Handle("GET /{$}", http.RedirectHandler("/metrics", http.StatusFound))
	mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
		_, _ = w.Write(m.Text(snapshot(), time.Now())) // fails only if the scraper has gone
	})
	server := &http.Server{
		Handler:        mux,
		ReadTimeout:    requestTimeout,
		WriteTimeout:   requestTimeout,
		IdleTimeout:    idleTimeout,
		MaxHeaderBytes: 16 << 10,
		ErrorLog:       logger.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Debug}),
	}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	return server.Serve(netutil.LimitListener(listener, maxConnections))
}
