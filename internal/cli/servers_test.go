package cli

import (
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestServersScripts(t *testing.T) {
	agent, guarded := consultest.NewAgent(t), consultest.NewAgent(t)
	variables := map[string]string{
		"CONSUL_HTTP_ADDR": agent.Addr,
		"GUARDED":          guarded.Addr,
		"CONSUL_RPC":       agent.AddServer(consultest.ServerOptions{}).RPCAddr,
		"GUARDED_RPC":      guarded.AddServer(consultest.ServerOptions{TLS: guarded.CA.MutualTLS()}).RPCAddr,
	}
	for name, region := range map[string]string{"FIRST": "global", "SECOND": "global", "EU": "eu"} {
		variables[name], _ = consultest.NewNomadServer(t, consultest.ServerOptions{Home: region})
		agent.RegisterNomad(variables[name])
	}
	variables["DEAD"] = testkit.RefusingAddress(t)
	agent.RegisterNomad(variables["DEAD"])
	guarded.RegisterNomad(variables["FIRST"])
	guarded.Grant("reader", "web")

	runScripts(t, "servers", testscript.Params{Setup: func(env *testscript.Env) error {
		for name, value := range variables {
			env.Setenv(name, value)
		}
		return nil
	}})
}
