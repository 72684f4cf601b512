package policy

import (
	"cmp"
	"maps"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
)

const anonymous = "anonymous"

// TaskToken returns the task's own Consul token from an environment that has
// been through TaskEnv, or else that of a sidecar. A task that has none gets the
// anonymous token.
func TaskToken(env map[string]string, sidecarToken string) string {
	return cmp.Or(strings.TrimSpace(env["CONSUL_HTTP_TOKEN"]), strings.TrimSpace(env["CONSUL_TOKEN"]), sidecarToken, anonymous)
}

// TaskEnv returns a copy of env without the credentials that it inherited from
// the Nomad agent, whose environment getenv reads. Nomad drops some of them
// itself, but its list varies by release and an operator can replace it.
func TaskEnv(p config.Plugin, env map[string]string, getenv func(string) string) map[string]string {
	clean := make(map[string]string, len(env))
	maps.Copy(clean, env)

	// A job can copy an inherited variable, so a secret goes under any name.
	for _, name := range config.TokenVariables() {
		if secret := strings.TrimSpace(getenv(name)); secret != "" {
			maps.DeleteFunc(clean, func(_, value string) bool { return holds(value, secret) })
		}
	}
	// Programs in the task would try to use the plugin's own files.
	for name, own := range map[string]string{
		"CONSUL_HTTP_TOKEN_FILE": p.Consul.TokenFile,
		"CONSUL_CLIENT_CERT":     p.Consul.TLS.CertFile,
		"CONSUL_CLIENT_KEY":      p.Consul.TLS.KeyFile,
		"NOMAD_CLIENT_CERT":      p.Nomad.TLS.CertFile,
		"NOMAD_CLIENT_KEY":       p.Nomad.TLS.KeyFile,
	} {
		if clean[name] == own && getenv(name) == own {
			delete(clean, name)
		}
	}
	return clean
}

// holds looks inside a value only for a secret as long as a UUID. A short one,
// such as a development cluster's "root", occurs in paths by chance.
func holds(value, secret string) bool {
	const uuidLength = 36
	return strings.TrimSpace(value) == secret || len(secret) >= uuidLength && strings.Contains(value, secret)
}
