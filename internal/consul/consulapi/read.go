package consulapi

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
	"strconv"

	"github.com/hashicorp/consul/api"
)

// Request is a read that consul/api lacks, or whose reply it decodes only in part.
type Request struct {
	Path  string
	Query url.Values
	// Token is empty for the endpoint's.
	Token string
	// Body, if set, is sent as JSON in a POST.
	Body any
}

// Read decodes the reply into out. It returns Consul's index, or 0 if there is none,
// also with an api.StatusError.
func (a *Agent) Read(ctx context.Context, r Request, out any) (index uint64, err error) {
	method, body := http.MethodGet, []byte(nil)
	if r.Body != nil {
		method = http.MethodPost
		if body, err = json.Marshal(r.Body); err != nil {
			return 0, err
		}
	}
	target := url.URL{Scheme: a.settings.Scheme, Host: a.settings.Address, Path: a.settings.PathPrefix + r.Path, RawQuery: r.Query.Encode()}
	request, err := http.NewRequestWithContext(ctx, method, target.String(), bytes.NewReader(body))
	if err != nil {
		return 0, err
	}
	request.Header.Set(tokenHeader, cmp.Or(r.Token, endpointToken))
	// This has net/http retry a POST on a connection that the agent had already closed.
	request.Header["Idempotency-Key"] = nil
	response, err := a.settings.HttpClient.Do(request)
	if err != nil {
		return 0, err
	}
	defer response.Body.Close()
	if body, err = io.ReadAll(response.Body); err != nil {
		return 0, err
	}
	index, _ = strconv.ParseUint(response.Header.Get("X-Consul-Index"), 10, 64)
	if response.StatusCode != http.StatusOK {
		return index, api.StatusError{Code: response.StatusCode, Body: string(body)}
	}
	return index, json.Unmarshal(body, out)
}
