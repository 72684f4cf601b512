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

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/discover"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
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

// nodeError marks a failure that no change to the job can mend.
type nodeError struct{ error }

func (f nodeError) Unwrap() error { return f.error }

// NodeFault reports whether a Permanent or UnknownToken error lies with the
// plugin's token or settings, or with Consul's. Any other is the job's mistake.
func NodeFault(err error) bool {
	_, ok := errors.AsType[nodeError](err)
	return ok
}

// misconfigured is a Permanent error of the node's, with its fix.
func misconfigured(problem, fix string) error {
	return nodeError{permanent(errfix.With(errors.New(problem), fix))}
}

func rateLimited(problem, fix string) error {
	return failure{kindRateLimited, errfix.With(errors.New(problem), "if this lasts, "+fix)}
}

// These two are replaced by explainDenial, which knows whose token it was.
var (
	errDenied       = errors.New("permission denied")
	errUnknownToken = errors.New("the token is unknown to Consul (ACL not found)")
)

func tokenRefused(err error) bool { return errors.Is(err, errDenied) || UnknownToken(err) }

// explainRefusal classifies an error that Consul sent. Every forwarding hop
// adds a prefix, so it matches by substring.
func explainRefusal(text string) error {
	text = strings.Join(strings.Fields(strings.ReplaceAll(text, "rpc error making call: ", "")), " ")
	has := func(part string) bool { return strings.Contains(text, part) }
	switch {
	case has("ACL not found"), has("Supplied token does not exist"):
		return failure{kindUnknownToken, errUnknownToken}
	case has("Permission denied"):
		return permanent(errDenied)
	case has("Connect must be enabled"):
		return misconfigured("the service mesh (Connect) is off", "set connect { enabled = true } on Consul's servers and this agent")
	case has("Rate limit reached"):
		return rateLimited("the datacenter's rate limit was reached", "raise csr_max_per_second in Consul's CA configuration")
	case has("RPC rate limit exceeded"):
		return rateLimited("the agent's limit on requests to its servers was reached", "raise limits.rpc_rate on the Consul agent")
	case has("rate limit exceeded"):
		return rateLimited("the servers' limit on requests was reached", "raise limits.request_limits on Consul's servers")
	case has("CA provider is nil"), has("CA is uninitialized"), has("no CA bootstrapped"):
		return errNoCA
	case has("response type not correct"):
		return errors.New("the agent is still waiting for its servers to sign")
	}
	return errors.New(text)
}

var errNoCA = errfix.With(fmt.Errorf("%w, so Consul's CA is not set up yet", identity.ErrNoRoots), "if this lasts, see the log of Consul's leader")

// explainDenial says whose token Consul refused, and how to mend it.
func explainDenial(err error, request Request) error {
	grant := fmt.Sprintf(`service %q { policy = "write" }`, request.Spec.Service)
	var problem, fix string
	switch {
	case NodeFault(err):
		return err
	case errors.Is(err, errUnknownToken):
		return unknownToken(request.PluginToken)
	case !errors.Is(err, errDenied):
		return err
	case request.PluginToken:
		return misconfigured("permission denied: the plugin's Consul token lacks service:write", "grant it "+grant)
	case request.Token == consulapi.Anonymous:
		problem, fix = "the task has no Consul token", "give it one with "+grant+", or give the plugin one and an allow rule for this job"
	default:
		problem, fix = "the task's Consul token lacks service:write", "grant it "+grant
	}
	return permanent(errfix.With(errors.New("permission denied: "+problem), fix))
}

func unknownToken(pluginToken bool) error {
	const problem = "the %s's token is unknown to Consul (ACL not found): it was deleted, has expired or is mistyped"
	if pluginToken {
		return nodeError{failure{kindUnknownToken, errfix.With(fmt.Errorf(problem, "plugin"),
			"put the SecretID of a token that exists into the plugin's token_file, or set it as token and restart the Nomad client")}}
	}
	return failure{kindUnknownToken, errfix.With(fmt.Errorf(problem, "task"),
		"give the task the SecretID of a token that exists, or replace the allocation if Nomad supplies its token")}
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
		return rateLimited("too many requests (status 429)", "raise limits.http_max_conns_per_client on the agent")
	case strings.Contains(status.Body, "HTTP request to an HTTPS server"):
		return misconfigured("this port serves HTTPS", "begin the address with https://")
	case strings.Contains(status.Body, "different trust domain"):
		return errfix.With(fmt.Errorf("%w: %w", errOldCluster, err), restartAgent)
	}
	return fmt.Errorf("%w (status %d)", err, status.Code)
}
