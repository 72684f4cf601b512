package policy

import (
	"errors"
	"fmt"
	"slices"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

const firstUnprivilegedPort = 1024

// ProxySite is where a proxy runs. Task handles hold it as JSON, so the tags are a
// stored format.
type ProxySite struct {
	address.Allocation

	HostNetwork bool `json:"host_network,omitempty"`
}

// CheckProxy refuses a proxy that this node does not allow.
func CheckProxy(p config.Plugin, site ProxySite) error {
	switch {
	case !p.AllowsProxies():
		return errfix.With(errors.New("proxy: this node runs no proxies"), "set allow_proxy = true in the plugin's config")
	case site.HostNetwork && !p.AllowCommands:
		// It could open any port of the host to the mesh.
		return errfix.With(errors.New("proxy: this node runs no proxy on the host's network"),
			`set mode = "bridge" in the group's network block, or allow_commands = true in the plugin's config`)
	}
	return nil
}

// Listeners checks what a job or a registration asks for. It returns that with its
// sockets located, and with the users who may call each upstream.
func Listeners(p config.Plugin, job nomad.Task, site ProxySite, asked mesh.Listeners) (mesh.Listeners, error) {
	l, err := asked.Map(site.Locate)
	if err == nil {
		err = l.Check()
	}
	if err != nil {
		return mesh.Listeners{}, err
	}
	for _, a := range l.Addresses() {
		if a.IsSocket() {
			err = a.CheckBindable()
		} else if a.Port < firstUnprivilegedPort && !p.AllowLowPorts {
			err = errfix.With(errors.New("this node allows no port below 1024"), "choose a higher one, or set allow_low_ports = true in the plugin's config")
		}
		if err != nil {
			return mesh.Listeners{}, fmt.Errorf("listen on %s: %w", a, err)
		}
	}
	for i := range l.Upstreams {
		u := &l.Upstreams[i]
		// A socket is in the host's file system, whichever network the task has.
		u.CheckUser = u.SocketMode == 0 && u.Listen.IsSocket() || site.HostNetwork && !u.Listen.IsSocket() || len(u.Users) > 0
		if u.UIDs, err = callerUIDs(AllowedUsers(p, job), u.Users); err != nil {
			return mesh.Listeners{}, fmt.Errorf("upstream %q: %w", u.Destination, err)
		}
	}
	return l, nil
}

// callerUIDs refuses a dynamic user, which Nomad would give to one job after another.
func callerUIDs(allowed, names []string) (uids []uint32, err error) {
	for _, name := range names {
		uid, dynamic := dynamicID(name)
		if !dynamic {
			user, err := lookUp(name)
			if err != nil {
				return nil, err
			}
			uid, dynamic = user.UID, user.NoAccount && isInDynamicRange(allowed, user.UID)
		}
		if dynamic {
			return nil, errfix.With(fmt.Errorf("users: %q is a dynamic user, which other jobs get too", name),
				"remove it; the dynamic users of this allocation's leaf tasks need no listing")
		}
		uids = append(uids, uid)
	}
	return uids, nil
}

func isInDynamicRange(allowed []string, id uint32) bool {
	return inRange(defaultDynamicUsers, id) || slices.ContainsFunc(allowed, func(entry string) bool { return inRange(entry, id) })
}
