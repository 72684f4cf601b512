package cli

import (
	"context"
	"fmt"
	"runtime"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/version"
)

func runVersion(_ context.Context, c *console, args []string) error {
	f := c.newFlags("version", "", "Prints this build's version, which a node shows as driver.leaf.version.")
	if _, err := f.parse(args, 0, 0); err != nil {
		return err
	}
	_, err := fmt.Fprintf(c.stdout, "%s %s (%s, %s/%s)\n", program, version.String(), runtime.Version(), runtime.GOOS, runtime.GOARCH)
	return err
}
