package rejoin

import (
	"bytes"
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
)

// client is a Nomad client's API, beside a Consul that lists no server yet.
type client struct {
	*rejoiner
	consul *consultest.Agent

	mu      sync.Mutex
	held    []string
	writes  int
	onQuery func(http.ResponseWriter) (answered bool)
}

func newClient(t *testing.T, held ...string) *client {
	c := &client{consul: consultest.NewAgent(t), held: held, onQuery: func(http.ResponseWriter) bool { return false }}
	server := httptest.NewServer(c)
	t.Cleanup(server.Close)
	c.rejoiner = &rejoiner{logger: hclog.NewNullLogger(), settings: config.Plugin{
		Consul: config.Consul{Endpoint: endpoint.Endpoint{Address: "http://" + c.consul.Addr}},
		Nomad:  config.Nomad{Endpoint: endpoint.Endpoint{Address: server.URL}, ServerServiceName: "nomad"},
	}}
	return c
}

func (c *client) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	c.mu.Lock()
	defer c.mu.Unlock()
	w.Header().Set("X-Nomad-Index", "1")
	switch {
	case r.Method == http.MethodPut:
		c.held, c.writes = r.URL.Query()["address"], c.writes+1
	case c.onQuery(w):
	case r.URL.Path == "/v1/agent/self":
		_, _ = w.Write([]byte(`{"config": {"Region": "eu"}}`))
	default:
		_ = json.NewEncoder(w).Encode(c.held)
	}
}

func (c *client) want(t *testing.T, writes int, held ...string) {
	t.Helper()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.writes != writes || !slices.Equal(c.held, held) {
		t.Errorf("after %d writes the list is %v, want %d and %v", c.writes, c.held, writes, held)
	}
}

func (c *client) mustRun(t *testing.T) {
	t.Helper()
	if err := c.round(t.Context()); err != nil {
		t.Fatal(err)
	}
}

func server(t *testing.T, region string) string {
	address, _ := consultest.NewNomadServer(t, consultest.ServerOptions{Home: region})
	return address
}

func TestListIsReplacedOnlyOnceNothingInItAnswers(t *testing.T) {
	t.Parallel()
	working, stop := consultest.NewNomadServer(t, consultest.ServerOptions{Home: "eu"})
	stranger, listed := server(t, "us"), server(t, "eu")
	c := newClient(t, stranger, working)
	c.consul.RegisterNomad(listed)
	c.consul.RegisterNomad(stranger)
	c.mustRun(t)
	c.want(t, 0, stranger, working)
	if asked := c.consul.Requests(""); len(asked) > 0 {
		t.Errorf("a working list made it ask Consul: %v", asked)
	}

	stop()
	c.mustRun(t)
	c.mustRun(t)
	c.want(t, 1, listed)
}

func TestServerThatForwardsToOurRegionCountsAsWorking(t *testing.T) {
	t.Parallel()
	forwarder, _ := consultest.NewNomadServer(t, consultest.ServerOptions{Home: "us", Federated: true})
	c := newClient(t, forwarder)
	c.consul.RegisterNomad(server(t, "eu"))
	c.mustRun(t)
	c.want(t, 0, forwarder)
}

func TestEmptyOrFailedSearchErasesNothing(t *testing.T) {
	t.Parallel()
	stranger := server(t, "us")
	c := newClient(t, stranger)
	for _, prepare := range []func(){
		func() {},
		func() { c.consul.RegisterNomad(stranger) },
		func() { c.consul.SetFaults(consultest.Faults{TooManyRequests: true}) },
	} {
		prepare()
		if c.round(t.Context()) == nil {
			t.Error("the round reported success")
		}
		c.want(t, 0, stranger)
	}
}

func TestListThatHealedDuringTheSearchIsKept(t *testing.T) {
	t.Parallel()
	c, unlisted := newClient(t), server(t, "eu")
	c.consul.RegisterNomad(server(t, "eu"))
	c.onQuery = func(http.ResponseWriter) bool {
		if len(c.consul.Requests("catalog")) > 0 {
			c.held = []string{unlisted}
		}
		return false
	}
	c.mustRun(t)
	c.want(t, 0, unlisted)
}

func TestRefusalNamesItsRemedy(t *testing.T) {
	t.Parallel()
	for status, remedy := range map[int]string{http.StatusInternalServerError: "retry_join", http.StatusForbidden: "token_file"} {
		c := newClient(t)
		c.onQuery = func(w http.ResponseWriter) bool {
			http.Error(w, "no servers", status)
			return true
		}
		if err := c.round(t.Context()); err == nil || !strings.Contains(err.Error(), remedy) {
			t.Errorf("status %d gave %v, want %s", status, err, remedy)
		}
	}
}

func TestLastingFailureIsLoggedOnceAndABriefOneNever(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log bytes.Buffer
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		began := time.Now()
		repeat(ctx, hclog.New(&hclog.LoggerOptions{Output: &log}), func(context.Context) error {
			switch since := time.Since(began); {
			case since < quietFor/2:
				return errDenied
			case since < time.Minute:
				return nil
			case since < 10*time.Minute:
				return errBlocked
			}
			return errNoServerForACLs
		})
		if strings.Count(log.String(), "\n") != 1 || !strings.Contains(log.String(), "retry_join") {
			t.Errorf("logged %q, want one line with the remedy", &log)
		}
	})
}
