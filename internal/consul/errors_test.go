package consul

import (
	"net/http"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer/issuertest"
)

func TestEachRateLimitNamesItsOwnSetting(t *testing.T) {
	t.Parallel()
	for _, tc := range []struct {
		status    int
		body, fix string
	}{
		{500, "rpc error making call: Rate limit reached, try again later", "csr_max_per_second"},
		{429, "rate limit exceeded, try again later or against a different server", "limits.request_limits"},
		{503, "rate limit exceeded for operation that can only be performed by the leader, try again later", "limits.request_limits"},
		{429, "RPC rate limit exceeded", "limits.rpc_rate"},
		{429, "Your IP is issuing too many concurrent connections, please rate limit your calls", "http_max_conns_per_client"},
	} {
		_, err := New(issuertest.OptionsForHandler(t, func(w http.ResponseWriter, _ *http.Request) { http.Error(w, tc.body, tc.status) })).Roots(t.Context())
		issuertest.WantFix(t, err, tc.fix)
		if !IsRateLimited(err) {
			t.Errorf("%q does not count as a rate limit", err)
		}
	}
}
