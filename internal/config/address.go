package config

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// parseAgentAddress splits the address of an HTTP API. The scheme is empty if
// the text has none; the target is a host with any port, or a socket's path.
func parseAgentAddress(text, usualPort string) (scheme, target string, err error) {
	scheme, target, found := strings.Cut(text, "://")
	if !found {
		target, err = parseHostPort(strings.TrimSuffix(text, "/"), usualPort)
		return "", target, err
	}
	switch scheme = strings.ToLower(scheme); scheme {
	case "unix":
		if !filepath.IsAbs(target) {
			return "", "", errors.New(`a socket needs an absolute path, as in "unix:///run/agent.sock"`)
		}
		return scheme, target, nil
	case "http":
		target, err = parseHostPort(strings.TrimSuffix(target, "/"), "80")
	case "https":
		target, err = parseHostPort(strings.TrimSuffix(target, "/"), "443")
	default:
		err = errfix.With(fmt.Errorf("the scheme %.16q is not known", scheme), "write http://, https://, unix:// or a bare host:port")
	}
	return scheme, target, err
}

// parseHostPort returns host:port, adding usualPort where the text has none.
func parseHostPort(text, usualPort string) (string, error) {
	// These parts of a URL may hold a password or a token, so quote nothing.
	if strings.ContainsAny(text, "@/?#") {
		return "", errors.New("write only a host and a port, with no user, path or query")
	}
	host, port, err := net.SplitHostPort(text)
	if err != nil {
		host, port = strings.Trim(text, "[]"), usualPort
	}
	_, notIP := netip.ParseAddr(host)
	_, notName := ParseDNSName(host)
	if notIP != nil && notName != nil || !isPort(port) {
		return "", errfix.With(fmt.Errorf("%.64q is not a host and a port", text),
			fmt.Sprintf(`write one such as "127.0.0.1:%s" or "[::1]:%[1]s"`, usualPort))
	}
	return net.JoinHostPort(host, port), nil
}

func isPort(text string) bool {
	port, err := strconv.ParseUint(text, 10, 16)
	return err == nil && port > 0
}

// parseListenAddress takes a bare port to mean loopback, and ":port" to mean
// every address.
func parseListenAddress(text string) (string, error) {
	address := strings.TrimSuffix(strings.TrimPrefix(text, "http://"), "/")
	if isPort(address) {
		return net.JoinHostPort("127.0.0.1", address), nil
	}
	if port, everywhere := strings.CutPrefix(address, ":"); everywhere && isPort(port) {
		return address, nil
	}
	if address, err := parseHostPort(address, ""); err == nil {
		return address, nil
	}
	return "", errfix.With(fmt.Errorf("%.64q is not an address to serve plain HTTP on", text),
		`write a host and a port, such as "127.0.0.1:9464"`)
}
