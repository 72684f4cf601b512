package consulapi

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/url"

	"github.com/hashicorp/consul/api"
)

// post asks a question of a path that takes only POST, for which consul/api has
// no raw call. An empty token means the endpoint's.
func (a *Agent) post(ctx context.Context, path, token string, in, out any) error {
	settings := a.settings
	body, err := json.Marshal(in)
	if err != nil {
		return err
	}
	target := url.URL{Scheme: settings.Scheme, Host: settings.Address, Path: settings.PathPrefix + path}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, target.String(), bytes.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set(tokenHeader, cmp.Or(token, endpointToken))
	// This has net/http retry on a connection that the agent had already closed.
	request.Header["Idempotency-Key"] = nil
	response, err := settings.HttpClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if body, err = io.ReadAll(response.Body); err != nil {
		return err
	}
	if response.StatusCode != http.StatusOK {
		return api.StatusError{Code: response.StatusCode, Body: string(body)}
	}
	return json.Unmarshal(body, out)
}
