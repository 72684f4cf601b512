package plugin

import (
	"errors"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/driver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/plugin/proto"
)

// failure turns any error into a status with our own code. Returned bare, an
// error that wraps a status from Consul would keep that one's code, and Nomad
// takes Unavailable for the death of the plugin.
func failure(code codes.Code, err error) error {
	if err == nil {
		return nil
	}
	result := status.New(code, wireText(err.Error()))
	if _, ok := errors.AsType[*driver.RecoverableError](err); ok {
		if marked, err := result.WithDetails(&proto.RecoverableError{Recoverable: true}); err == nil {
			result = marked
		}
	}
	return result.Err()
}

// wireText makes text fit for a protobuf string. One stray byte, as from a
// script's output, would otherwise fail the whole message.
func wireText(text string) string { return strings.ToValidUTF8(text, "\ufffd") }
