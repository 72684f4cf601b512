package node

import (
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/consulagent"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/consulserver"
)

var issuers = map[config.Issuer]func(issuer.Options) issuer.Issuer{
	config.IssuerAgent:   consulagent.New,
	config.IssuerServers: consulserver.New,
}

// NewIssuer returns the issuer that the plugin's configuration names.
func NewIssuer(options issuer.Options) issuer.Issuer { return issuers[options.Issuer](options) }
