// Command nomad-driver-leaf is a Nomad task driver that gives each task its
// Consul service certificate, and carries its traffic in the mesh. The one binary is
// the plugin that Nomad launches, the shim that supervises each process, the proxy,
// and the operator's tool.
package main

import (
	"os"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/proxy"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/supervisor"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/plugin"
)

func main() {
	switch {
	case supervisor.IsShim(os.Args):
		os.Exit(supervisor.Main())
	case proxy.IsProxy(os.Args):
		os.Exit(proxy.Main())
	case len(os.Args) == 1 && plugin.LaunchedByNomad():
		plugin.Serve()
	default:
		os.Exit(cli.Run(os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
	}
}
