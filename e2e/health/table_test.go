package health

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func brokenNodes() map[string]brokenNode {
	all := brokenTokens()
	maps.Copy(all, brokenStateDirs())
	maps.Copy(all, brokenConsuls())
	maps.Copy(all, brokenFiles())
	return all
}

var everything = ability{startsWeb: true, startsOther: true, renews: true}

func brokenTokens() map[string]brokenNode {
	const unknown = `^FAIL  token +Consul does not know the plugin's token\n +Fix: give the SecretID`
	return map[string]brokenNode{
		"the token that every job needs is deleted": {
			setup: setup{requireRule: true},
			fault: (*node).deleteToken, repair: (*node).giveNewToken,
			reason: `plugin's.* token`, doctor: []string{`^FAIL  driver .*plugin's.* token.*\n +Fix: .*token`, unknown},
		},
		"the token that every job needs is mistyped": {
			setup: setup{requireRule: true, issuer: "agent"},
			fault: func(n *node) { n.writeToken("00000000-1111-2222-3333-444444444444") }, repair: (*node).giveNewToken,
			reason: `plugin's.* token`, doctor: []string{`^FAIL  driver `, unknown},
		},
		"a token that some jobs need is deleted": {
			setup: setup{issuer: "agent"},
			fault: (*node).deleteToken, repair: (*node).giveNewToken,
			can:    ability{startsOther: true},
			reason: `plugin's.* token`, doctor: []string{unknown},
		},
		"everyone can read the token": {
			fault:  func(n *node) { testkit.Must(n.t, os.Chmod(n.tokenFile(), 0o644)) },
			repair: func(n *node) { testkit.Must(n.t, os.Chmod(n.tokenFile(), 0o600)) },
			can:    everything,
			doctor: []string{`^warn  secret files .*/token has mode 0644\n +Fix: chmod 0600 `},
		},
	}
}

func (n *node) deleteToken() {
	_, err := n.c.Consul.ACL().TokenDelete(n.token.AccessorID, nil)
	testkit.Must(n.t, err)
}

func brokenStateDirs() map[string]brokenNode {
	row := func(tmpfs string, fault, repair func(*node), reason, fix string) brokenNode {
		advice := reason + `.*\n +Fix: ` + fix
		return brokenNode{
			setup: setup{tmpfs: tmpfs}, fault: fault, repair: repair, noticed: 30 * time.Second, recovered: 20 * time.Second,
			reason: reason, doctor: []string{`^FAIL  driver .*` + advice, `^FAIL  state_dir .*` + advice},
		}
	}
	chmod := func(mode os.FileMode) func(*node) {
		return func(n *node) { testkit.Must(n.t, os.Chmod(n.stateDir, mode)) }
	}
	return map[string]brokenNode{
		"state_dir is full":          row("size=1m", (*node).fillStateDir, (*node).freeStateDir, `state_dir \S+ is full`, "free some room"),
		"state_dir is out of inodes": row("nr_inodes=100", (*node).useUpInodes, (*node).freeStateDir, `no inodes`, "free some room"),
		"state_dir is read-only":     row("size=1m", remount(syscall.MS_RDONLY), remount(0), `read-only file system`, "mount it read-write"),
		"state_dir is open to all":   row("", chmod(0o777), chmod(0o700), `has mode 0777`, "run chmod 0700"),
	}
}

func (n *node) filler() string {
	dir := n.stateDir + "/filler"
	testkit.Must(n.t, os.MkdirAll(dir, 0o700))
	return dir
}

func (n *node) fillStateDir() {
	if err := os.WriteFile(n.filler()+"/big", make([]byte, 2<<20), 0o600); !errors.Is(err, syscall.ENOSPC) {
		n.t.Fatalf("filling state_dir gave %v", err)
	}
}

func (n *node) useUpInodes() {
	dir := n.filler()
	for i := range 100 {
		if err := os.WriteFile(fmt.Sprintf("%s/%d", dir, i), nil, 0o600); errors.Is(err, syscall.ENOSPC) {
			return
		}
	}
	n.t.Fatal("state_dir still has inodes")
}

func (n *node) freeStateDir() { testkit.Must(n.t, os.RemoveAll(n.filler())) }

func remount(flags uintptr) func(*node) {
	return func(n *node) {
		cluster.Eventually(n.t, "a moment when no file is open for writing", func() error {
			return syscall.Mount("", n.stateDir, "", syscall.MS_REMOUNT|flags, "")
		})
	}
}

func brokenConsuls() map[string]brokenNode {
	var snapshot []byte
	serverTLS := func(from, to string) func(*node) {
		return func(n *node) {
			n.Config.Plugin = strings.Replace(n.Config.Plugin, from, to, 1)
			n.restartClient()
		}
	}
	return map[string]brokenNode{
		"the only server is stopped": {
			setup: setup{datacenter: &toStop},
			prepare: func(n *node) {
				n.await(0, "a server", func() error { return n.scrape(`^nomad_leaf_consul_servers 1$`) })
			},
			fault: func(n *node) { toStop.server.Stop(n.t) },
			repair: func(n *node) {
				toStop.server.Start(n.t)
				n.await(0, "the server to be counted again", func() error { return n.scrape(`^nomad_leaf_consul_servers 1$`) })
			},
			reason: `Consul`, doctor: []string{`^FAIL  driver `, `^FAIL  consul `}, metrics: []string{`^nomad_leaf_consul_servers 0$`},
		},
		"the agent is away": {
			setup: setup{issuer: "agent", proxy: true},
			fault: func(n *node) { n.proxy.Down() }, repair: func(n *node) { n.proxy.Restore() },
			reason: `from Consul at http://127\.0\.0\.1:`, doctor: []string{`^FAIL  driver `, `^FAIL  consul `},
		},
		"the plugin looks for Consul where Nomad does not": {
			fault: func(n *node) {
				n.Config.Env = []string{fmt.Sprintf("CONSUL_HTTP_ADDR=127.0.0.1:%d", cluster.FreePort(n.t))}
				n.restartClient()
			},
			repair: func(n *node) {
				n.Config.Env = nil
				n.restartClient()
			},
			reason: `connection refused`, doctor: []string{`^FAIL  consul .*\n +Fix: .*put these keys.*\n +consul \{\n +address = "http://127\.0\.0\.1:\d+"\n`},
		},
		"the agent's cache is from before a restore": {
			setup: setup{issuer: "agent", datacenter: &toRestore},
			prepare: func(n *node) {
				stream, _, err := toRestore.agent.API.Snapshot().Save(nil)
				testkit.Must(n.t, err)
				snapshot, err = io.ReadAll(stream)
				testkit.Must(n.t, errors.Join(err, stream.Close()))
				// After only one, the restored root would have cross-signed the leaf's.
				ca := &cluster.Cluster{Consul: toRestore.agent.API}
				ca.RotateCA(n.t)
				ca.RotateCA(n.t)
			},
			fault: func(n *node) {
				testkit.Must(n.t, toRestore.agent.API.Snapshot().Restore(nil, bytes.NewReader(snapshot)))
				n.await(0, "the restore to reach the running task", func() error { return matches(n.Log(), "restart the Consul agent") })
			},
			repair: func(n *node) { toRestore.agent.Restart(n.t) },
			can:    ability{startsOther: true},
			reason: `restart the Consul agent`, doctor: []string{`^FAIL .*\n +Fix: .*restart the Consul agent`},
		},
		"the servers want a client certificate": {
			setup: setup{datacenter: &withTLS, consulKeys: "server_tls {\n" + tlsFiles + "}"},
			fault: serverTLS(tlsFiles, tlsCA), repair: serverTLS(tlsCA, tlsFiles),
			reason: `cert_file`, doctor: []string{`^FAIL  driver [^;]*\n +Fix: .*cert_file`, `^FAIL  consul servers [^;]*\n +Fix: .*cert_file`},
			metrics: []string{`^nomad_leaf_consul_servers 0$`},
		},
	}
}

func brokenFiles() map[string]brokenNode {
	const guard = "\nrequire_rule = true"
	restartWithGuard := func(n *node) {
		n.Config.HCL, n.Config.Plugin = "", n.Config.Plugin+guard
		n.restartClient()
		n.WaitReady(n.t)
	}
	restartWithFile := func(hcl string) func(*node) {
		return func(n *node) {
			n.Config.HCL = hcl
			n.restartClient()
		}
	}
	return map[string]brokenNode{
		"require_rule is outside config": {
			fault: func(n *node) {
				restartWithFile(`plugin "nomad-driver-leaf" { require_rule = true }`)(n)
				n.WaitReady(n.t)
				n.await(0, "the task to be recovered", func() error { return n.scrape(`task="running"`) })
			},
			repair: restartWithGuard, can: everything, guardOff: true,
			doctor: []string{`^FAIL  plugin block .*ignores require_rule`},
		},
		"require_rule is added, and the client only reloaded": {
			fault: func(n *node) {
				file := filepath.Join(n.ConfigDir, "1-base.hcl")
				text, err := os.ReadFile(file)
				testkit.Must(n.t, err)
				testkit.Must(n.t, os.WriteFile(file, []byte(strings.Replace(string(text), rule, rule+guard, 1)), 0o644))
				n.Signal(n.t, syscall.SIGHUP)
				n.await(0, "the client to reload", func() error { return matches(n.Log(), "Reloading configuration") })
			},
			repair: restartWithGuard, can: everything, guardOff: true,
			doctor: []string{`^FAIL  settings .* for require_rule\n +Fix: restart the Nomad client`},
		},
		"Nomad refuses the plugin block": {
			fault:  restartWithFile(`plugin "nomad-driver-leaf" { config { consul { token_file = "${CREDENTIALS_DIRECTORY}/t" } issuer = "agent" } }`),
			repair: restartWithFile(""), clientExits: true,
			doctor: []string{`^FAIL  plugin block .*token_file.*template`},
		},
	}
}
