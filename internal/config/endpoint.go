package config

import (
	"cmp"
	"errors"
	"strconv"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/textfile"
)

// ConsulFromEnv returns the Consul agent that the CONSUL_* variables name.
func ConsulFromEnv(getenv func(string) string) (endpoint.Endpoint, error) {
	return consulAgent().fromEnv(getenv)
}

// NomadFromEnv returns the Nomad agent that the NOMAD_* variables name.
func NomadFromEnv(getenv func(string) string) (endpoint.Endpoint, error) {
	return nomadAgent().fromEnv(getenv)
}

// agent names the variables of one product. A name is empty where the product
// has no such variable.
type agent struct {
	prefix                            string
	address, useTLS, token, tokenFile string
	port                              string
}

func consulAgent() agent {
	return agent{
		prefix: "CONSUL_", port: "8500",
		address: "HTTP_ADDR", useTLS: "HTTP_SSL", token: "HTTP_TOKEN", tokenFile: "HTTP_TOKEN_FILE",
	}
}

func nomadAgent() agent {
	return agent{prefix: "NOMAD_", port: "4646", address: "ADDR", token: "TOKEN"}
}

func (a agent) fromEnv(getenv func(string) string) (endpoint.Endpoint, error) {
	var err error
	decoded := a.decode(&section{err: &err}, getenv)
	return decoded, err
}

// decode reads a block, and the variables for whatever the block leaves out.
func (a agent) decode(s *section, getenv func(string) string) endpoint.Endpoint {
	// As a section, the environment gives errors that name the variable.
	env := &section{prefix: a.prefix, texts: map[string]string{}, err: s.err}
	for _, name := range []string{a.address, a.useTLS, a.token, a.tokenFile, "CACERT", "CAPATH", "CLIENT_CERT", "CLIENT_KEY", "TLS_SERVER_NAME"} {
		if name != "" {
			env.texts[name] = getenv(a.prefix + name)
		}
	}

	e := endpoint.Endpoint{TLS: decodeTLS(s, "tls_server_name")}
	e.Address = a.decodeAddress(s, env, e.TLS != endpoint.TLS{})
	if strings.HasPrefix(e.Address, "https://") {
		e.TLS = tlsFromEnv(e.TLS, env)
	} else {
		s.refuse("an https:// address", "ca_file", "cert_file", "key_file", "tls_server_name")
	}

	if s.has("token") && s.has("token_file") {
		s.failf("token", "token_file is set too; keep one of them")
	}
	switch {
	case s.has("token_file"):
		e.TokenFile = s.text("token_file")
	case s.has("token"):
		e.Token = value(s, "token", "", parseToken)
	case env.has(a.tokenFile):
		e.TokenFile = env.text(a.tokenFile)
	default:
		e.Token = value(env, a.token, "", parseToken)
	}
	return e
}

func (a agent) decodeAddress(s, env *section, hasTLSKeys bool) string {
	from, key := s, "address"
	if !s.has(key) {
		from, key = env, a.address
	}
	scheme, target, err := parseAgentAddress(cmp.Or(from.text(key), "127.0.0.1"), a.port)
	from.check(key, err)

	askedForTLS := value(env, a.useTLS, false, parseBool)
	switch {
	// As with Consul's own commands, CONSUL_HTTP_SSL outranks the scheme in
	// CONSUL_HTTP_ADDR.
	case scheme == "" && (hasTLSKeys || askedForTLS), scheme == "http" && from == env && askedForTLS:
		scheme = "https"
	case scheme == "":
		scheme = "http"
	}
	return scheme + "://" + target
}

func decodeTLS(s *section, serverNameKey string) endpoint.TLS {
	certFile, keyFile := keyPair(s, "cert_file", "key_file")
	return endpoint.TLS{CAFile: s.text("ca_file"), CertFile: certFile, KeyFile: keyFile, ServerName: s.text(serverNameKey)}
}

func tlsFromEnv(t endpoint.TLS, env *section) endpoint.TLS {
	t.CAFile = cmp.Or(t.CAFile, env.text("CACERT"), env.text("CAPATH"))
	t.ServerName = cmp.Or(t.ServerName, env.text("TLS_SERVER_NAME"))
	if t.CertFile == "" {
		t.CertFile, t.KeyFile = keyPair(env, "CLIENT_CERT", "CLIENT_KEY")
	}
	return t
}

func keyPair(s *section, cert, key string) (certFile, keyFile string) {
	if s.has(cert) || s.has(key) {
		const hint = "a client certificate and its key go together"
		s.require(cert, hint)
		s.require(key, hint)
	}
	return s.text(cert), s.text(key)
}

func parseToken(text string) (string, error) {
	if !textfile.IsToken(text) {
		return "", errfix.With(errors.New("it holds more than a token"), "give only the secret ID")
	}
	return text, nil
}

func parseBool(text string) (bool, error) {
	flag, err := strconv.ParseBool(text)
	if err != nil {
		return false, errors.New("write true or false")
	}
	return flag, nil
}
