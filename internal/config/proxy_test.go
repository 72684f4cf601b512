package config

import (
	"encoding/json"
	"testing"
)

func TestProxyBlock(t *testing.T) {
	task, err := DecodeTask(parse(t, `service = "web" command = "/bin/web" proxy {
		inbound { listen = 2000  to = " 8080 " }
		upstream { service = "db"  listen = "5432"  datacenter = "DC2"  mesh_gateway = "Local"  users = ["root", "root"] }
		expose { listen = 2001  path = "/a"  to = "localhost:8080" }
		expose { listen = 2001  path = "/b"  to = "unix://alloc/b" }
	}`))
	const want = `{"inbound":{"listen":":2000","to":"127.0.0.1:8080"},` +
		`"upstreams":[{"listen":"127.0.0.1:5432","destination":{"name":"db","datacenter":"dc2","mesh_gateway":"local"},"users":["root"]}],` +
		`"exposed":[{"listen":":2001","path":"/a","to":"127.0.0.1:8080"},{"listen":":2001","path":"/b","to":"unix://alloc/b"}]}`
	if got, _ := json.Marshal(task.Proxy); err != nil || string(got) != want || task.ChangeMode != ChangeNoop {
		t.Errorf("got %s, %q and %v", got, task.ChangeMode, err)
	}
	if task, err = DecodeTask(parse(t, `service = "web" proxy {}`)); err != nil || task.Proxy == nil || !task.Proxy.IsEmpty() || !task.HasProcess() {
		t.Errorf("an empty block gave %+v and %v", task.Proxy, err)
	}
}

func TestProxyErrorsNameTheKeyAndTheFix(t *testing.T) {
	for block, want := range map[string]string{
		`inbound { listen = 1 }`:                                                            "proxy.inbound.to: is required",
		`inbound { listen = 1 to = 1 }`:                                                     "one of the proxy's own",
		`inbound { listen = 1 to = "10.0.0.1:2" }`:                                          "neither loopback nor a socket",
		`inbound { listen = "http" to = 2 }`:                                                `proxy.inbound.listen: "http" is not an address`,
		`inbound { listen = 1 to = 2 } inbound { listen = 3 to = 4 }`:                       "the block appears 2 times",
		`upstream { listen = 1 }`:                                                           "upstream block 1: service: is required",
		`upstream { service = "db" listen = "0.0.0.0:1" }`:                                  "could call as this service",
		`upstream { service = "db" listen = 1 mesh_gateway = "far" }`:                       `write one of ["none" "local" "remote"]`,
		`upstream { service = "db" listen = 1 datacenter = "a&b" }`:                         "is not a datacenter",
		`inbound { listen = 1 to = 2 } upstream { service = "db" listen = 1 }`:              "two listeners have the address",
		`expose { listen = 1 to = 2 path = "health" }`:                                      `write one such as "/health"`,
		`expose { listen = 1 to = 2 path = "/a" } expose { listen = 1 to = 3 path = "/a" }`: "leads to two places",
	} {
		_, err := DecodeTask(parse(t, `service = "web" proxy { `+block+` }`))
		wantError(t, block, err, want)
	}
	_, err := DecodePlugin(parse(t, `allow_commands = false default_intention_policy = "allow"`), environment{}.get)
	wantError(t, "default_intention_policy", err, "has no effect without allow_proxy = true")
}
