package config

import (
	"fmt"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// Environment is what DecodePlugin found among the variables. It holds no secret.
type Environment struct {
	// Values holds the variables that were read and are set, except for tokens.
	Values map[string]string `json:"values,omitempty"`
	// Tokens names the variables that hold a token or a password, whether or not
	// the plugin uses them.
	Tokens []string `json:"tokens,omitempty"`
	// SuppliesConsulToken is true if the plugin's token is CONSUL_HTTP_TOKEN.
	SuppliesConsulToken bool `json:"supplies_consul_token,omitempty"`
}

// TokenVariables names the variables in which Consul's and Nomad's tools look
// for a token or a password.
func TokenVariables() []string {
	return []string{"CONSUL_HTTP_AUTH", "CONSUL_HTTP_TOKEN", "CONSUL_TOKEN", "NOMAD_HTTP_AUTH", "NOMAD_TOKEN"}
}

// TokenWarning returns nil unless a variable holds a token. Nomad interpolates
// the agent's variables into a job before a driver sees it, so the driver cannot
// keep them from jobs.
func (e Environment) TokenWarning() error {
	if len(e.Tokens) == 0 {
		return nil
	}
	return errfix.With(
		fmt.Errorf("the Nomad client's environment holds a token in %s, which a job can read as ${%s} unless the client's env.denylist has it",
			strings.Join(e.Tokens, ", "), e.Tokens[0]),
		"unset it there, and give the plugin its token with token_file")
}

// observe returns a getenv that notes in e what it is asked for.
func (e *Environment) observe(getenv func(string) string) func(string) string {
	secret := map[string]bool{}
	for _, name := range TokenVariables() {
		secret[name] = true
		if strings.TrimSpace(getenv(name)) != "" {
			e.Tokens = append(e.Tokens, name)
		}
	}
	return func(name string) string {
		value := getenv(name)
		if value != "" && !secret[name] {
			if e.Values == nil {
				e.Values = map[string]string{}
			}
			e.Values[name] = value
		}
		return value
	}
}
