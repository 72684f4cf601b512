package driver

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/feed"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/watch"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/node"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/policy"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// proxyState is what a handle holds of a task's proxy.
type proxyState struct {
	// Version is the newest snapshot that the proxy serves.
	Version int              `json:"version"`
	Site    policy.ProxySite `json:"site"`
	// Listeners are the job's, as the node's policy passed them.
	Listeners mesh.Listeners `json:"listeners"`
}

// authorizeProxy returns nil for a task without a proxy.
func (d *Driver) authorizeProxy(spec TaskSpec) (*proxyState, error) {
	if spec.Config.Proxy == nil {
		return nil, nil
	}
	site := policy.ProxySite{
		Allocation:  address.Allocation{Dir: spec.AllocDir, Task: spec.Name, MountDir: filepath.Dir(spec.Env["NOMAD_TASK_DIR"])},
		HostNetwork: spec.NetworkNamespace == "",
	}
	if err := policy.CheckProxy(d.config, site); err != nil {
		return nil, err
	}
	listeners, err := policy.Listeners(d.config, spec.task(), site, *spec.Config.Proxy)
	if err != nil {
		return nil, fmt.Errorf("proxy: %w", err)
	}
	return &proxyState{Version: mesh.Version, Site: site, Listeners: listeners}, nil
}

// sidecarToken returns the token that Nomad gives a sidecar, or "". The files for Envoy
// beside it are never read, since they may hold the Nomad client's own token.
func (t *task) sidecarToken() string {
	const maxToken = 4 << 10
	if t.Proxy == nil {
		return ""
	}
	dir, err := taskfs.OpenDir(t.AllocDir, t.Name, "secrets")
	if err != nil {
		return ""
	}
	defer dir.Close()
	token, _, _ := dir.Read("si_token", maxToken) // the request then fails, and says that there is no token
	return strings.TrimSpace(string(token))
}

func (d *Driver) newFeed(t *task, grant policy.Grant) *feed.Feed {
	return feed.New(d.node.Mesh, feed.Task{
		Name: t.Name, Record: t.record, Slot: t.slot, Event: t.event, Logger: t.logger,
		DynamicUsers: func() []uint32 { return d.tasks.usersOf(t.AllocID, t.inheritedUsers()) },
		Task: watch.Task{
			AllocID: t.AllocID, Service: t.Config.Service, Version: t.Proxy.Version, Listeners: t.Proxy.Listeners, DefaultIntention: d.config.DefaultIntention,
			Check: func(l mesh.Listeners) (mesh.Listeners, error) {
				return policy.Listeners(d.config, t.Task, t.Proxy.Site, l)
			},
			Credential: func() (issuer.Credential, error) { return grant.Credential(t.record.Tokens().Consul) },
		},
	})
}

// inheritUsers keeps a recovered proxy open to the allocation's other tasks, which
// Nomad may hand to this plugin a moment later.
func (t *task) inheritUsers() {
	if stored, err := t.origin.LoadProxy(); err == nil {
		t.inherited, t.inheritedUntil = stored.Snapshot.DynamicUsers, time.Now().Add(node.RecoveryGracePeriod)
	}
}

func (t *task) inheritedUsers() []uint32 {
	if time.Now().After(t.inheritedUntil) {
		return nil
	}
	return t.inherited
}

// updateProxies returns once the proxies know who now has t's dynamic user. A program's
// first call may be its first instruction, and Nomad gives a free user to the next job.
func (d *Driver) updateProxies(ctx context.Context, t *task) {
	if !t.DynamicUser {
		return
	}
	for _, other := range d.tasks.all() {
		if other != t && other.feed != nil && (other.AllocID == t.AllocID || slices.Contains(other.inheritedUsers(), t.UID)) && !other.feed.Update(ctx) {
			other.feed.Wake()
		}
	}
}

// Proxies asks the chosen proxies for their counters, all at once.
func (n nodeTasks) Proxies(ctx context.Context, chosen func(state.TaskID) bool) map[state.TaskID]mesh.Status {
	var mu sync.Mutex
	var wg sync.WaitGroup
	all := map[state.TaskID]mesh.Status{}
	for _, t := range n.tasks.all() {
		if id := (state.TaskID{AllocID: t.AllocID, Task: t.Name}); t.feed != nil && !t.ended() && chosen(id) {
			wg.Go(func() {
				status := t.feed.Status(ctx)
				mu.Lock()
				defer mu.Unlock()
				all[id] = status
			})
		}
	}
	wg.Wait()
	return all
}
