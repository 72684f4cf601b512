package consul

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"syscall"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/discover"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/neterr"
)

// kind says what can be done about a failure.
type kind int

const (
	// kindPassing may go away by itself, or at another server.
	kindPassing kind = iota
	kindPermanent
	kindUnknownToken
	kindRateLimited
)

type failure struct {
	kind kind
	error
}

func (f failure) Unwrap() error { return f.error }

func permanent(err error) error { return failure{kindPermanent, err} }

func kindOf(err error) kind {
	f, _ := errors.AsType[failure](err)
	return f.kind
}

// Permanent reports whether retrying cannot help until someone changes a
// setting or a policy. The error's text names the cause and the fix.
func Permanent(err error) bool { return kindOf(err) == kindPermanent }

// UnknownToken reports whether Consul does not know the token. That is not
// Permanent, because a token made a moment ago may not have been replicated.
func UnknownToken(err error) bool { return kindOf(err) == kindUnknownToken }

// errDenied is completed by explainDenial, which knows the service.
var errDenied = errors.New("permission denied")

// explainRefusal classifies an error that Consul sent. Every forwarding hop
// adds a prefix, so it matches by substring.
func explainRefusal(text string) error {
	text = strings.Join(strings.Fields(strings.ReplaceAll(text, "rpc error making call: ", "")), " ")
	has := func(part string) bool { return strings.Contains(text, part) }
	switch {
	case has("ACL not found"):
		return failure{kindUnknownToken, errors.New("the token is unknown to Consul (ACL not found); it was deleted, has expired or is mistyped")}
	case has("Permission denied"):
		return permanent(errDenied)
	case has("Connect must be enabled"):
		return permanent(errors.New("the service mesh (Connect) is off; set connect { enabled = true } on Consul's servers and this agent"))
	case has("Rate limit reached"), has("rate limit exceeded"):
		return failure{kindRateLimited, errors.New("the datacenter's rate limit was reached; if this lasts, raise csr_max_per_second in Consul's CA configuration")}
	case has("CA provider is nil"), has("CA is uninitialized"), has("no CA bootstrapped"):
		return errNoCA
	case has("response type not correct"):
		return errors.New("the agent is still waiting for its servers to sign")
	}
	return errors.New(text)
}

var errNoCA = fmt.Errorf("%w, so Consul's CA is not set up yet; if this lasts, see the log of Consul's leader", identity.ErrNoRoots)

func explainDenial(err error, request Request) error {
	if !errors.Is(err, errDenied) {
		return err
	}
	grant := fmt.Sprintf(`service %q { policy = "write" }`, request.Want.Service)
	if request.Token == consulapi.Anonymous {
		return fmt.Errorf("%w: the task has no Consul token; give it one with %s, or give the plugin one and an allow rule for this job", err, grant)
	}
	return fmt.Errorf("%w: the Consul token lacks service:write; grant it %s", err, grant)
}

// explainAgent words an error from a request to the agent, and adds the fix.
func (c *Client) explainAgent(err error) error {
	if status, ok := errors.AsType[api.StatusError](err); ok {
		return explainStatus(status)
	}
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Errorf("%w: it is JSON, but not as Consul sends it (at %q)", consulapi.ErrBadReply, mismatch.Field)
	}
	usesTLS := strings.HasPrefix(c.options.Settings.Address, "https:")
	_, dialing := errors.AsType[*net.OpError](err)
	switch {
	case errors.Is(err, identity.ErrNoRoots):
		return errNoCA
	case errors.Is(err, discover.ErrHiddenByACLs):
		return permanent(err)
	case errors.Is(err, syscall.ECONNREFUSED), dialing && errors.Is(err, syscall.ENOENT):
		return neterr.WithFix(err, "start the Consul agent, or correct address in the plugin's consul block")
	case neterr.Unverified(err):
		return neterr.WithFix(err, "check ca_file and tls_server_name in the plugin's consul block")
	case errors.Is(err, http.ErrSchemeMismatch), usesTLS && neterr.HungUp(err):
		return neterr.WithFix(err, "check that this port serves HTTPS and, with verify_incoming, cert_file and key_file in the plugin's consul block")
	}
	return neterr.Plain(err)
}

func explainStatus(status api.StatusError) error {
	err := explainRefusal(status.Body)
	switch {
	case kindOf(err) != kindPassing, errors.Is(err, errNoCA):
		return err
	case status.Code == http.StatusTooManyRequests:
		return failure{kindRateLimited, errors.New("too many requests (status 429); if this lasts, raise limits.http_max_conns_per_client on the agent")}
	case strings.Contains(status.Body, "HTTP request to an HTTPS server"):
		return permanent(errors.New("this port serves HTTPS; begin the address with https://"))
	case strings.Contains(status.Body, "different trust domain"):
		return fmt.Errorf("%w; the agent's cache is from before the cluster was rebuilt, so restart the Consul agent", err)
	}
	return fmt.Errorf("%w (status %d)", err, status.Code)
}
