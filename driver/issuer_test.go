package driver

import (
	"errors"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func ruleFor(service string) []any {
	return []any{block{"namespace": "default", "job": "shop", "services": []any{service}}}
}

func TestChoiceOfToken(t *testing.T) {
	t.Parallel()
	n := newClient(t, block{"consul": block{"token": "plugin"}, "allow": ruleFor("ruled")})
	n.consul.Grant("plugin", "ruled", "own", "other")
	n.consul.Grant("task", "own")

	for _, test := range []struct {
		service, taskToken, wantToken string
		wantDenied                    bool
	}{
		{"ruled", "task", "plugin", false},
		{"own", "task", "task", false},
		{"other", "task", "task", true},
		{"none", "", "anonymous", true},
	} {
		spec := n.spec(block{"service": test.service})
		spec.Env["CONSUL_HTTP_TOKEN"] = test.taskToken
		handle, err := n.Start(t.Context(), spec)
		if _, recoverable := errors.AsType[*RecoverableError](err); (err != nil) != test.wantDenied || recoverable {
			t.Errorf("%s: Start = %v, want a final refusal: %t", test.service, err, test.wantDenied)
		}
		requests := n.consul.Requests("leaf/" + test.service)
		if test.wantDenied {
			if len(requests) > 0 {
				t.Errorf("%s: Consul saw %+v, want no request for a leaf", test.service, requests)
			}
			requests = slices.DeleteFunc(n.consul.Requests("token/self"), func(r consultest.Request) bool { return r.Token != test.wantToken })
		}
		if len(requests) != 1 || requests[0].Token != test.wantToken {
			t.Errorf("%s: Consul saw %+v, want one request with token %q", test.service, requests, test.wantToken)
		}
		if state := string(handle.State); strings.Contains(state, `"task"`) || strings.Contains(state, `"plugin"`) {
			t.Errorf("%s: the handle holds a token: %s", test.service, state)
		}
	}
}

func TestWaitIsExplainedAndEndsRecoverably(t *testing.T) {
	t.Parallel()
	n := newClient(t, block{"start_timeout": "4s"})
	n.consul.SetFaults(consultest.Faults{Leaf: consultest.WrongKey})
	spec := n.spec(nil)

	_, err := n.Start(t.Context(), spec)
	if _, recoverable := errors.AsType[*RecoverableError](err); !recoverable || !strings.Contains(err.Error(), "key does not match") {
		t.Errorf("Start = %v, want a recoverable error with the cause", err)
	}
	n.waitEvent(spec, `Waiting up to 4s for a certificate for service "web"`)
	if messages := n.messages(spec); len(messages) > 2 {
		t.Errorf("one cause took the events %q", messages)
	}
	if _, err := os.Stat(taskPath(spec, "secrets/tls")); !os.IsNotExist(err) {
		t.Errorf("files were written for a refused leaf: %v", err)
	}
}

func TestSilenceIsNamedAsTheCause(t *testing.T) {
	t.Parallel()
	n := newClient(t, block{"start_timeout": "1s"})
	n.consul.SetFaults(consultest.Faults{Silent: true})
	if _, err := n.Start(t.Context(), n.spec(nil)); err == nil || !strings.Contains(err.Error(), n.consul.Addr+": no answer") {
		t.Errorf("Start = %v, want it to name the address that did not answer", err)
	}
}

func TestRestartTakesTheRecordOnlyForTheSameRequest(t *testing.T) {
	t.Parallel()
	n := newClient(t, block{"issuer": "servers"})
	spec := n.spec(nil)
	n.start(spec)
	first := leafOnDisk(t, spec)
	if names := first.Certificate().DNSNames; !slices.Equal(names, []string{"web.service.consul", "web.service.dc1.consul"}) {
		t.Errorf("names %q, want the service's own", names)
	}

	n.consul.SetFaults(consultest.Faults{Silent: true, NoLeader: true})
	n.launch(block{"issuer": "servers"})
	testkit.Must(t, os.RemoveAll(taskPath(spec, "secrets/tls")))
	spec.ID += "b"
	n.start(spec)
	if leafOnDisk(t, spec).Fingerprint() != first.Fingerprint() {
		t.Error("the restart did not use the record")
	}

	n.consul.SetFaults(consultest.Faults{})
	n.launch(block{"issuer": "servers"})
	spec.ID, spec.Config.Service = spec.ID+"c", "api"
	n.start(spec)
	if uri := leafOnDisk(t, spec).Certificate().URIs[0].String(); !strings.HasSuffix(uri, "/svc/api") {
		t.Errorf("a start for another service got %s", uri)
	}
}

func TestJobThatLostItsGrantRunsOnAndIsToldWhy(t *testing.T) {
	t.Parallel()
	n := newClient(t, block{"issuer": "servers", "require_rule": true, "allow": ruleFor("web")})
	spec := n.spec(script("exec sleep 1000", nil))
	handle := n.start(spec)

	// What concerns only the process has no say in renewal.
	n.launch(block{"issuer": "servers", "allow_commands": false})
	testkit.Must(t, n.Recover(handle))
	_, err := n.Renew(t.Context(), spec.AllocID, spec.Name)
	testkit.Must(t, err)

	n.launch(block{"issuer": "servers", "require_rule": true, "allow": ruleFor("api")})
	testkit.Must(t, n.Recover(handle))
	go n.Wait(t.Context(), spec.ID) //nolint:errcheck // Nomad's wait is what lets events through
	n.waitEvent(spec, "allow {")
	if _, err := n.Renew(t.Context(), spec.AllocID, spec.Name); err == nil {
		t.Error("renewed without a grant")
	}
	if status, err := n.Inspect(spec.ID); err != nil || status.Exit != nil {
		t.Errorf("the task is not running: %+v, %v", status, err)
	}
}

func TestOnlyTheTasksOwnTokenFailsAStartForGood(t *testing.T) {
	t.Parallel()
	const agent, servers = "agent", "servers"
	for name, test := range map[string]struct {
		issuer, pluginToken, service, taskToken string
		faults                                  consultest.Faults
		want                                    string
		fatal                                   bool
	}{
		"task's denied":            {issuer: agent, service: "db", taskToken: "web's", want: "the task's Consul token lacks", fatal: true},
		"task's unknown":           {issuer: servers, service: "db", taskToken: "deleted", want: "the task's token is unknown", fatal: true},
		"plugin's denied":          {issuer: agent, pluginToken: "web's", service: "ruled", want: "the plugin's Consul token lacks"},
		"plugin's denied to sign":  {issuer: servers, pluginToken: "web's", service: "ruled", want: "the plugin's Consul token lacks"},
		"plugin's unknown":         {issuer: agent, pluginToken: "deleted", service: "ruled", want: "the plugin's token is unknown"},
		"plugin's finds no server": {issuer: servers, pluginToken: "deleted", service: "web", taskToken: "web's", want: "the plugin's token is unknown"},
		"servers hidden":           {issuer: servers, service: "web", want: "ACLs hide"},
		"Connect off":              {issuer: agent, service: "web", taskToken: "web's", faults: consultest.Faults{ConnectOff: true}, want: "(Connect) is off"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			consul := consultest.NewAgent(t)
			consul.AddServer(consultest.ServerOptions{})
			consul.Grant("web's", "web")
			consul.SetFaults(test.faults)
			settings := block{"issuer": test.issuer, "allow": ruleFor("ruled")}
			if test.pluginToken != "" {
				settings["consul"] = block{"token": test.pluginToken}
			}
			n := newClientBeside(t, consul, settings)
			spec := n.spec(block{"service": test.service})
			spec.Env["CONSUL_HTTP_TOKEN"] = test.taskToken
			_, err := n.Start(t.Context(), spec)
			if err == nil || !strings.Contains(err.Error(), test.want) || errors.As(err, new(*RecoverableError)) == test.fatal {
				t.Errorf("Start = %v, want %q, fatal: %t", err, test.want, test.fatal)
			}
		})
	}
}
