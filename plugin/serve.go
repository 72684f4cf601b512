package plugin

import (
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"

	"github.com/hashicorp/go-hclog"
	goplugin "github.com/hashicorp/go-plugin"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/driver"
)

// LaunchedByNomad reports whether the environment holds Nomad's handshake.
func LaunchedByNomad() bool { return os.Getenv(cookieKey) == cookieValue }

// Serve answers Nomad until it ends the plugin. Tasks keep running afterwards.
func Serve() {
	// Once Nomad's client has been killed, stderr is a broken pipe, and the next
	// log line would end this process. Ignoring the signal would pass to tasks.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

	// Not the agent's, so that our files have the modes that we ask for.
	syscall.Umask(0o022)

	// The heap is small and mostly idle, so collecting sooner costs little.
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(50)
	}

	// Nomad reads JSON lines from stderr, and filters them by its own log level.
	logger := hclog.New(&hclog.LoggerOptions{Level: hclog.Debug, JSONFormat: true, Output: os.Stderr})
	d := driver.New(logger)
	defer d.Close()
	goplugin.Serve(serveConfig(d, logger))
}
