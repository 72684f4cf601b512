// Package endpoint says how to reach an agent's HTTP API: its address, a token
// and TLS files. Files are read when they are needed, so they can be replaced
// without a restart.
package endpoint

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/textfile"
)

const connectTimeout = 5 * time.Second

// Endpoint is how to reach an agent's HTTP API.
type Endpoint struct {
	// Address is a URL whose scheme is http, https or unix.
	Address   string
	Token     string
	TokenFile string
	TLS       TLS
}

// TLS names the files of one side of a TLS connection.
type TLS struct {
	CAFile     string
	CertFile   string
	KeyFile    string
	ServerName string
}

// HasToken reports whether a token or a token file is configured.
func (e Endpoint) HasToken() bool { return e.Token != "" || e.TokenFile != "" }

// CurrentToken returns the token, or "" if there is none.
func (e Endpoint) CurrentToken() (string, error) {
	if e.TokenFile == "" {
		return e.Token, nil
	}
	token, err := textfile.Token(e.TokenFile)
	if err != nil {
		return "", fmt.Errorf("read token_file: %w", err)
	}
	return token, nil
}

// Transport returns a transport that uses no proxy, and the URL to give it. The
// product's name is for the error.
func (e Endpoint) Transport(product string) (*http.Transport, *url.URL, error) {
	dialer := &net.Dialer{Timeout: connectTimeout}
	transport := &http.Transport{DialContext: dialer.DialContext, MaxResponseHeaderBytes: 64 << 10}
	if path, ok := strings.CutPrefix(e.Address, "unix://"); ok {
		transport.DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) { return dialer.DialContext(ctx, "unix", path) }
		return transport, &url.URL{Scheme: "http", Host: "localhost"}, nil
	}
	base, err := url.Parse(e.Address)
	if err != nil || base.Host == "" || (base.Scheme != "http" && base.Scheme != "https") {
		return nil, nil, fmt.Errorf("the %s address %q is not an http, https or unix URL", product, e.Address)
	}
	transport.DialTLSContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		config, err := e.TLS.ClientConfig()
		if err != nil {
			return nil, err
		}
		return (&tls.Dialer{NetDialer: dialer, Config: config}).DialContext(ctx, network, address)
	}
	return transport, base, nil
}

// NewClient returns a client that follows no redirect, which would take the token along.
func NewClient(transport http.RoundTripper) *http.Client {
	return &http.Client{Transport: transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
}
