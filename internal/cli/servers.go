package cli

import (
	"context"
	"errors"
)

func runServers(context.Context, *console, []string) error {
	return errors.ErrUnsupported
}
