package wire

import (
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

// Nomad converts each value by our schema before we see it, so only a real
// client can show what arrives.
func TestCoreValuesAsPeopleTypeThem(t *testing.T) {
	c := cluster.Start(t, cluster.Config{Client: cluster.NomadConfig{Plugin: `
		issuer          = "Servers"
		rotation_window = 0
		unveil_by_task  = "true"
		consul {
			transport = "RPC"
		}
		allow {
			namespace = "default"
			job       = "typed"
			ip_ranges = ["192.0.2.0/24", "2001:db8::/32"]
		}
		allow {
			namespace = "default"
			job       = "other"
			services  = ["*"]
		}
		nomad {}`}})
	submit := func(id, config string) *cluster.Task {
		return c.Run(t, fmt.Sprintf(`job %q {
			type = "batch"
			group "g" {
				reschedule {
					attempts = 0
				}
				task "t" {
					driver = "leaf"
					config {
						service = "web"
						%s
					}
				}
			}
		}`, id, config)).Task(t, "t")
	}
	typed := submit("typed", `
		command       = "/bin/sh"
		args          = ["-c", "echo $0 $1 $2", 8080, 1.5, true]
		unveil        = []
		change_mode   = "Signal"
		change_signal = "usr1"
		key_perms     = 0640
		dns_names     = "Web.Service.Consul."
		ip_addresses  = ["192.0.2.1"]
		pkcs12 {
			password = 123456
		}`)
	refused := map[string]*cluster.Task{
		`splay: 30 has no unit; write "30s"`:  submit("no-unit", `splay = 30`),
		`pkcs12.password: is required`:        submit("empty-block", `pkcs12 {}`),
		`dns_names: entry 1: write one value`: submit("nested", `dns_names = [{ a = 1 }, ["b"], null]`),
		`deliver block 2: owner: is required`: submit("unlike-blocks", `
			deliver {
				task        = "a"
				owner       = 999
				change_mode = "noop"
			}
			deliver {
				task = "b"
			}`),
	}

	typed.WaitLog(t, "8080 1.5 true", 1)
	if info, err := os.Stat(typed.Path("secrets/tls/keystore.p12")); err != nil || info.Mode().Perm() != 0o640 {
		t.Errorf("keystore.p12: got %v, %v; want mode 0640", info, err)
	}
	if names := typed.Certificate(t).Leaf.DNSNames; !slices.Equal(names, []string{"web.service.consul", "web.service.dc1.consul"}) {
		t.Errorf("got the names %q", names)
	}
	for want, task := range refused {
		task.WaitEvent(t, want)
		if state := task.WaitDead(t); state.Restarts != 0 {
			t.Errorf("%s: restarted %d times, want a bad config to be final", want, state.Restarts)
		}
	}
}
