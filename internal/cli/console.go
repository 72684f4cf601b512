package cli

import (
	"encoding/json"
	"fmt"
	"io"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

// A console is a command's standard streams.
type console struct {
	stdin          io.Reader
	stdout, stderr io.Writer
}

// warnf writes one line to stderr, made safe for a terminal.
func (c *console) warnf(format string, args ...any) {
	fmt.Fprintf(c.stderr, "Warning: %s\n", printable.Line(fmt.Sprintf(format, args...)))
}

// printJSON writes a command's result for its -json flag.
func (c *console) printJSON(result any) error {
	text, err := json.MarshalIndent(result, "", "  ")
	if err != nil {
		return fmt.Errorf("encode the result: %w", err)
	}
	_, err = fmt.Fprintln(c.stdout, printable.JSON(text))
	return err
}
