package shim

import (
	"cmp"
	"maps"
	"path/filepath"
	"slices"
	"strings"
)

// withReachablePaths translates the paths that Nomad gives a Connect-native
// task, which it writes as if every task ran in a chroot. It leaves alone any
// other value, which the job has set.
func withReachablePaths(spec Spec) Spec {
	secrets := cmp.Or(spec.Env["NOMAD_SECRETS_DIR"], filepath.Join(spec.AllocDir, spec.Task, "secrets"))
	spec.Env, spec.Args = maps.Clone(spec.Env), slices.Clone(spec.Args)
	translate := func(name, given, reachable string) {
		if spec.Env[name] != given {
			return
		}
		spec.Env[name] = reachable
		// Nomad has already put the variable's value in the arguments.
		for i, arg := range spec.Args {
			if flag, ok := strings.CutSuffix(arg, given); ok && (flag == "" || strings.HasSuffix(flag, "=")) {
				spec.Args[i] = flag + reachable
			}
		}
	}
	for name, file := range map[string]string{
		"CONSUL_CACERT": "consul_ca_file.pem", "CONSUL_CLIENT_CERT": "consul_cert_file.pem", "CONSUL_CLIENT_KEY": "consul_key_file.pem",
	} {
		translate(name, "/secrets/"+file, filepath.Join(secrets, file))
	}
	// Nomad listens on this path, so unlike NOMAD_ALLOC_DIR it fits a socket's address.
	const socket = "/alloc/tmp/consul_http.sock"
	translate("CONSUL_HTTP_ADDR", "unix://"+socket, "unix://"+filepath.Join(spec.AllocDir, socket))
	return spec
}
