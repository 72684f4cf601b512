package consul

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"syscall"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consulapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/discover"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/neterr"
)

// RestartAgent is the fix for an agent whose cache is stale.
const RestartAgent = "restart the Consul agent on this node"

// replicationGracePeriod covers a token that was made just before a start, and
// has not reached every server yet.
const replicationGracePeriod = 3 * time.Second

var (
	// ErrOldCluster means that the agent missed a rebuild of the cluster.
	ErrOldCluster = errors.New("the Consul agent's cache is from before the cluster was rebuilt")
	// ErrDenied is replaced by ExplainDenial, which knows whose token it was.
	ErrDenied = issuer.Refuse(errors.New("permission denied"))

	errUnknownToken = errors.New("the token is unknown to Consul (ACL not found)")
	errRateLimited  = errors.New("rate limited")
)

// IsUnknownToken reports whether Consul does not know the token.
func IsUnknownToken(err error) bool { return errors.Is(err, errUnknownToken) }

// IsTokenRefused reports whether Consul denied the token or does not know it.
func IsTokenRefused(err error) bool { return errors.Is(err, ErrDenied) || IsUnknownToken(err) }

// IsRateLimited reports whether one of Consul's rate limits refused the request.
func IsRateLimited(err error) bool { return errors.Is(err, errRateLimited) }

// IsTransient reports whether a failure may pass by itself, or at another server.
func IsTransient(err error) bool { return !issuer.IsRefused(err) && !IsRateLimited(err) }

// Misconfigured returns a refusal that is the node's fault, with its fix.
func Misconfigured(problem, fix string) error {
	return issuer.NodeFault(issuer.Refuse(errfix.With(errors.New(problem), fix)))
}

func rateLimited(problem, fix string) error {
	return errfix.With(errfix.Reword(errRateLimited, problem), "if this lasts, "+fix)
}

// ExplainRefusal classifies an error that Consul sent. Every forwarding hop
// adds a prefix, so it matches by substring.
func ExplainRefusal(text string) error {
	text = strings.Join(strings.Fields(strings.ReplaceAll(text, "rpc error making call: ", "")), " ")
	has := func(part string) bool { return strings.Contains(text, part) }
	switch {
	case has("ACL not found"), has("Supplied token does not exist"):
		return &issuer.RefusedError{Err: errUnknownToken, GracePeriod: replicationGracePeriod}
	case has("Permission denied"):
		return ErrDenied
	case has("Connect must be enabled"):
		return Misconfigured("the service mesh (Connect) is off", "set connect { enabled = true } on Consul's servers and this agent")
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

// ExplainDenial says whose token Consul refused, and how to fix it.
func ExplainDenial(err error, request issuer.Request) error {
	grant := fmt.Sprintf(`service %q { policy = "write" }`, request.Spec.Service)
	var problem, fix string
	switch {
	case issuer.IsNodeFault(err):
		return err
	case errors.Is(err, errUnknownToken):
		return UnknownToken(request.PluginToken)
	case !errors.Is(err, ErrDenied):
		return err
	case request.PluginToken:
		return Misconfigured("permission denied: the plugin's Consul token lacks service:write", "grant it "+grant)
	case request.Token == consulapi.Anonymous:
		problem, fix = "the task has no Consul token", "give it one with "+grant+", or give the plugin one and an allow rule for this job"
	default:
		problem, fix = "the task's Consul token lacks service:write", "grant it "+grant
	}
	return issuer.Refuse(errfix.With(errors.New("permission denied: "+problem), fix))
}

// UnknownToken returns the refusal of the plugin's token or of the task's.
func UnknownToken(pluginToken bool) error {
	refusal := func(owner, fix string) error {
		problem := "the " + owner + "'s token is unknown to Consul (ACL not found): it was deleted, has expired or is mistyped"
		return &issuer.RefusedError{Err: errfix.With(errfix.Reword(errUnknownToken, problem), fix), GracePeriod: replicationGracePeriod}
	}
	if pluginToken {
		return issuer.NodeFault(refusal("plugin", "put the SecretID of a token that exists into the plugin's token_file, or set it as token and restart the Nomad client"))
	}
	return refusal("task", "give the task the SecretID of a token that exists, or replace the allocation if Nomad supplies its token")
}

// ExplainAgent words an error from a request to the agent, and adds the fix.
func ExplainAgent(settings config.Consul, err error) error {
	if status, ok := errors.AsType[api.StatusError](err); ok {
		return explainStatus(status)
	}
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Errorf("%w: it is JSON, but not as Consul sends it (at %q)", consulapi.ErrBadReply, mismatch.Field)
	}
	usesTLS := strings.HasPrefix(settings.Address, "https:")
	_, dialing := errors.AsType[*net.OpError](err)
	switch {
	case errors.Is(err, identity.ErrNoRoots):
		return errNoCA
	case errors.Is(err, discover.ErrHiddenByACLs):
		return issuer.Refuse(err)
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
	err := ExplainRefusal(status.Body)
	switch {
	case !IsTransient(err), errors.Is(err, errNoCA):
		return err
	case status.Code == http.StatusTooManyRequests:
		return rateLimited("too many requests (status 429)", "raise limits.http_max_conns_per_client on the agent")
	case strings.Contains(status.Body, "HTTP request to an HTTPS server"):
		return Misconfigured("this port serves HTTPS", "begin the address with https://")
	case strings.Contains(status.Body, "different trust domain"):
		return errfix.With(fmt.Errorf("%w: %w", ErrOldCluster, err), RestartAgent)
	}
	return fmt.Errorf("%w (status %d)", err, status.Code)
}
