package cluster

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"

	consul "github.com/hashicorp/consul/api"
)

// ConnectHCL returns the consul block for a Nomad agent that reaches this one through a
// relay, which stands in for two things that Consul 1.7 lacks. It answers the JWT login
// with a real token for the service that the JWT names, as Nomad's usual binding rule
// would. And it reports version 1.8.0, without which Nomad places no sidecar_task.
func (a *ConsulAgent) ConnectHCL(t TB) string {
	t.Helper()
	version := regexp.MustCompile(`"Version":\s*"1\.7\.\d+"`)
	relay := NewHTTPProxy(t, a.HTTPAddr)
	relay.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		switch r.URL.Path {
		case "/v1/acl/login":
			if token, err := mintServiceToken(a.API, r); err != nil {
				http.Error(w, err.Error(), http.StatusForbidden)
			} else {
				_ = json.NewEncoder(w).Encode(token) // Nomad reports a broken reply
			}
		case "/v1/agent/self":
			reply := httptest.NewRecorder()
			r.Header.Del("Accept-Encoding")
			next.ServeHTTP(reply, r)
			w.WriteHeader(reply.Code)
			_, _ = w.Write(version.ReplaceAll(reply.Body.Bytes(), []byte(`"Version": "1.8.0"`)))
		default:
			next.ServeHTTP(w, r)
		}
	})
	return fmt.Sprintf(`
consul {
  address = %q
  service_identity {
    aud = ["consul.io"]
    ttl = "1h"
  }
}
`, relay.Addr)
}

func mintServiceToken(client *consul.Client, r *http.Request) (*consul.ACLToken, error) {
	var login consul.ACLLoginParams
	if err := json.NewDecoder(r.Body).Decode(&login); err != nil {
		return nil, err
	}
	parts := strings.Split(login.BearerToken, ".")
	if len(parts) != 3 {
		return nil, errors.New("the bearer token is not a JWT")
	}
	var claims struct {
		Service string `json:"nomad_service"`
	}
	if err := json.NewDecoder(base64.NewDecoder(base64.RawURLEncoding, strings.NewReader(parts[1]))).Decode(&claims); err != nil {
		return nil, err
	}
	identities := []*consul.ACLServiceIdentity{{ServiceName: claims.Service}}
	token, _, err := client.ACL().TokenCreate(&consul.ACLToken{ServiceIdentities: identities}, nil)
	return token, err
}
