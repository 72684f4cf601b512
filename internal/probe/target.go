package probe

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"strconv"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// Target is what to call: a host and a port, or else a service. Its tags are a part of
// the control socket's format.
type Target struct {
	Host        string           `json:"host,omitempty"`
	Port        uint16           `json:"port,omitempty"`
	Destination mesh.Destination `json:"destination,omitzero"`
	// Expect is the service whose identity must be served, if the user has named one.
	Expect string `json:"expect,omitempty"`
}

// ParseTarget reads host:port, an https URL, a port of loopback, or SERVICE[@DATACENTER].
// expect may be empty.
func ParseTarget(text, expect string) (target Target, err error) {
	if target.Expect = expect; expect != "" {
		if err := config.CheckServiceName(expect); err != nil {
			return target, err
		}
	}
	text = strings.TrimSpace(text)
	if _, err := netip.ParseAddr(strings.Trim(text, "[]")); err == nil {
		return target, errfix.With(fmt.Errorf("%q has no port", text), "write one, as in 192.0.2.7:8443 or [::1]:8443")
	}
	host, port, err := net.SplitHostPort(text)
	switch link, linkErr := url.Parse(text); {
	case strings.Contains(text, "://"):
		if linkErr != nil || link.Scheme != "https" {
			return target, errors.New("only an https URL can be probed; or write host:port, or a service")
		}
		host, port = link.Hostname(), cmp.Or(link.Port(), "443")
	case text != "" && strings.Trim(text, "0123456789") == "":
		port = text
	case err != nil:
		name, datacenter, remote := strings.Cut(text, "@")
		if target.Destination.Name, err = strings.TrimSuffix(name, ".service.consul"), nil; remote {
			target.Destination.Datacenter, err = config.ParseDatacenter(datacenter)
		}
		return target, cmp.Or(config.CheckServiceName(target.Destination.Name), err)
	}
	number, err := strconv.ParseUint(port, 10, 16)
	if err != nil || number == 0 {
		return target, errfix.With(fmt.Errorf("%.64q is not a port", port), "write a number from 1 to 65535")
	}
	target.Host, target.Port = cmp.Or(host, "127.0.0.1"), uint16(number)
	return target, nil
}
