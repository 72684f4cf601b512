package cli

import (
	"context"
	"errors"
)

func runProtocol(context.Context, *console, []string) error {
	return errors.ErrUnsupported
}
