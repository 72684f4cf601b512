package consulapi

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

const (
	tokenHeader = "X-Consul-Token"
	// endpointToken stands in a request for the endpoint's current token. No
	// real token can equal it, since a header cannot carry a NUL.
	endpointToken = "\x00endpoint"

	// Anonymous is the token that asks for no rights at all. An empty token
	// would get those of the agent's default token.
	Anonymous = "anonymous"

	// defaultTimeout applies to a request that has no deadline of its own.
	defaultTimeout = 30 * time.Second

	maxLeafReply  = 1 << 20
	maxRootsReply = 4 << 20
	maxOtherReply = 64 << 20 // the member list of a very large datacenter
	maxErrorText  = 2 << 10
)

// ErrBadReply marks a reply that was cut short, too large or not JSON.
var ErrBadReply = errors.New("bad reply")

// guard sets each request's token and deadline, and checks the whole reply
// before consul/api, which has no limits, reads it.
type guard struct {
	agent endpoint.Endpoint
	next  http.RoundTripper
}

func (g *guard) RoundTrip(request *http.Request) (*http.Response, error) {
	ctx := request.Context()
	if _, ok := ctx.Deadline(); !ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, defaultTimeout)
		defer cancel()
	}
	request = request.Clone(ctx)
	token, err := g.setToken(request.Header)
	if err != nil {
		return nil, err
	}
	response, err := g.next.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer func(body io.Closer) { _ = body.Close() }(response.Body)

	var body []byte
	if response.StatusCode != http.StatusOK {
		// What could be read says enough beside the status.
		body, _ = io.ReadAll(io.LimitReader(response.Body, maxLeafReply))
		body = []byte(ErrorText(string(body), token))
	} else if body, err = readJSON(response, replyLimit(request.URL.Path)); err != nil {
		return nil, err
	}
	response.Body = io.NopCloser(bytes.NewReader(body))
	return response, nil
}

func (g *guard) setToken(header http.Header) (token string, err error) {
	if token = header.Get(tokenHeader); token == endpointToken {
		if token, err = g.agent.CurrentToken(); err != nil {
			return "", err
		}
	}
	if header.Del(tokenHeader); token != "" {
		header.Set(tokenHeader, token)
	}
	return token, CheckToken(token)
}

// CheckToken refuses a token that no request can carry.
func CheckToken(token string) error {
	if strings.ContainsFunc(token, func(r rune) bool { return r < ' ' || r > '~' }) {
		return errfix.With(errors.New("the Consul token holds a line break or another character that no token has"), "give the token's SecretID alone")
	}
	return nil
}

func replyLimit(path string) int64 {
	switch {
	case strings.Contains(path, "/connect/ca/leaf/"):
		return maxLeafReply
	case strings.HasSuffix(path, "/connect/ca/roots"):
		return maxRootsReply
	}
	return maxOtherReply
}

// readJSON quotes nothing of a bad reply, which may hold a key.
func readJSON(response *http.Response, limit int64) ([]byte, error) {
	tooLarge := fmt.Errorf("%w: it is too large, over the limit of %d MiB", ErrBadReply, limit>>20)
	if response.ContentLength > limit {
		return nil, tooLarge
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, limit+1))
	switch {
	case int64(len(body)) > limit:
		return nil, tooLarge
	case response.Request.Context().Err() != nil:
		return nil, context.Cause(response.Request.Context())
	case err == nil && (json.Valid(body) || len(body) == 0 && response.Request.Method != http.MethodGet):
		return body, nil
	case err != nil || len(body) == 0 || endsEarly(body):
		return nil, fmt.Errorf("%w: it was cut short after %d bytes", ErrBadReply, len(body))
	}
	return nil, errfix.With(fmt.Errorf("%w: it is not JSON", ErrBadReply), "check that the address is that of Consul's HTTP API")
}

func endsEarly(body []byte) bool {
	err := json.NewDecoder(bytes.NewReader(body)).Decode(new(json.RawMessage))
	return errors.Is(err, io.ErrUnexpectedEOF)
}

// ErrorText makes a server's error fit for a log or an event: short, and
// without the token, which a proxy on the way may have echoed.
func ErrorText(text, token string) string {
	if token != "" && token != Anonymous {
		text = strings.ReplaceAll(text, token, "[token]")
	}
	if strings.Contains(text, "PRIVATE KEY") {
		return "[text that holds a private key]"
	}
	if len(text) > maxErrorText {
		text = text[:maxErrorText] + "..."
	}
	return strings.ToValidUTF8(text, "")
}
