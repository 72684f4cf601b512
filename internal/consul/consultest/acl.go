package consultest

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
)

// Grant turns ACLs on, with a default of deny, and gives a token the service
// identities. Like those, it may then read nodes and services.
func (a *Agent) Grant(token string, services ...string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.tokens == nil {
		a.tokens = map[string][]string{"": nil, "anonymous": nil}
	}
	a.tokens[token] = services
}

// Revoke deletes a token. Leaves that the agent cached for it are still served.
func (a *Agent) Revoke(token string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.tokens, token)
}

// authorize checks service:write, or with no service the right to read. The
// caller holds a.mu.
func (a *Agent) authorize(token, service string) error {
	services, known := a.tokens[token]
	switch {
	case a.tokens == nil:
		return nil
	case !known:
		return errUnknownToken
	case len(services) > 0 && (service == "" || slices.Contains(services, service)):
		return nil
	case a.release.explainsRefusals:
		return fmt.Errorf("%w: token with AccessorID '0a1b' lacks permission 'service:write' on %q", errDenied, service)
	}
	return errDenied
}

// refuseIfACLsOff goes by the agent's own configuration. The caller holds a.mu.
func (a *Agent) refuseIfACLsOff(w http.ResponseWriter) (refused bool) {
	if a.tokens != nil && !a.faults.AgentWithoutACLs {
		return false
	}
	http.Error(w, "ACL support disabled", http.StatusUnauthorized)
	return true
}

// serveAuthorize answers as an agent whose cache of tokens is empty. Without
// servers it applies its down policy, which denies and gives no error.
func (a *Agent) serveAuthorize(w http.ResponseWriter, r *http.Request) {
	const maxQuestions = 64
	var questions []struct {
		Resource, Segment, Access string
		Allow                     bool
	}
	err := json.NewDecoder(r.Body).Decode(&questions)
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.refuseIfACLsOff(w) {
		return
	}
	if err != nil || len(questions) > maxQuestions {
		http.Error(w, "Bad request", http.StatusBadRequest)
		return
	}
	for i, q := range questions {
		refusal := a.authorize(tokenOf(r), q.Segment)
		if errors.Is(refusal, errUnknownToken) && !a.faults.NoServers {
			writeError(w, refusal)
			return
		}
		questions[i].Allow = refusal == nil && q.Resource == "service" && !a.faults.NoServers
	}
	writeJSON(w, 0, questions, "")
}

// serveOwnToken is answered by a server, never from the agent's cache.
func (a *Agent) serveOwnToken(w http.ResponseWriter, r *http.Request) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.refuseIfACLsOff(w) {
		return
	}
	if err := a.faults.readError(r); err != nil {
		writeError(w, err)
		return
	}
	if _, known := a.tokens[tokenOf(r)]; !known {
		err := errUnknownToken
		if a.release.explainsRefusals {
			err = fmt.Errorf("token does not exist: %w", err)
		}
		writeError(w, err)
		return
	}
	writeJSON(w, 1, struct{ SecretID string }{tokenOf(r)}, "")
}
