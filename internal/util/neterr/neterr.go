// Package neterr sorts network errors by their likely fix, and words them for
// messages that already name the address.
package neterr

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/url"
	"os"
	"syscall"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// Plain drops the URL and the socket addresses from an error's text. They
// differ at each try, so one lasting fault would read as many.
func Plain(err error) error {
	plain := err
	if request, ok := errors.AsType[*url.Error](plain); ok {
		plain = request.Err
	}
	if operation, ok := errors.AsType[*net.OpError](plain); ok && !isAlert(operation) {
		plain = operation.Err
	}
	if call, ok := errors.AsType[*os.SyscallError](plain); ok {
		plain = call.Err
	}
	text := plain.Error()
	switch {
	case TimedOut(err):
		text = "no answer in time"
	case errors.Is(err, io.EOF):
		text = "the connection was closed without an answer"
	}
	return errfix.Reword(err, text)
}

// WithFix is Plain followed by its fix.
func WithFix(err error, fix string) error { return errfix.With(Plain(err), fix) }

// Unverified reports whether the peer's certificate failed to verify.
func Unverified(err error) bool {
	_, ok := errors.AsType[*tls.CertificateVerificationError](err)
	return ok
}

// HungUp reports whether the peer accepted the connection and then ended it.
// A disagreement over TLS looks like this, in a form that depends on timing.
func HungUp(err error) bool {
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	return IsAlert(err) || notTLS || errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

// TimedOut reports whether a deadline passed.
func TimedOut(err error) bool {
	return errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded)
}

// IsAlert reports whether the peer sent a TLS alert.
func IsAlert(err error) bool {
	operation, ok := errors.AsType[*net.OpError](err)
	return ok && isAlert(operation)
}

func isAlert(operation *net.OpError) bool { return operation.Op == "remote error" }
