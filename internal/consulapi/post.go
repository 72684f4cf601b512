package consulapi

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/url"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
)

// Post exchanges JSON with a path that takes only POST, for which consul/api
// has no raw call. It sends the endpoint's token.
func Post(ctx context.Context, endpoint config.Endpoint, path string, in, out any) error {
	settings, err := settingsFor(endpoint)
	if err != nil {
		return err
	}
	body, err := json.Marshal(in)
	if err != nil {
		return err
	}
	target := url.URL{Scheme: settings.Scheme, Host: settings.Address, Path: settings.PathPrefix + path}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, target.String(), bytes.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set(tokenHeader, endpointToken)
	request.Close = true // nothing else uses this client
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
