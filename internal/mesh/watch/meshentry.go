package watch

import (
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/consul/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
)

// upgradeInterval is how often a Consul before 1.10 is asked for the mesh entry, which it
// lacks. Each request puts two errors in its log.
const upgradeInterval = 10 * time.Minute

// meshTLS is one direction of the mesh config entry.
type meshTLS struct {
	TLSMinVersion, TLSMaxVersion string
	CipherSuites, ECDHCurves     []string
}

// meshSettings is what the proxy takes from the mesh config entry.
type meshSettings struct {
	tls  mesh.TLS
	http mesh.HTTPSettings
}

// meshEntryQuestion needs no right, so the whole node shares it.
func meshEntryQuestion() question[meshSettings] {
	var lackedAt time.Time
	return question[meshSettings]{
		queryKey: queryKey{name: "mesh"},
		schedule: schedule{operation: "mesh", pool: rulePool, interval: rulesInterval, followsIntentions: true},
		read: func(c *call) (meshSettings, error) {
			if time.Since(lackedAt) < upgradeInterval {
				return meshSettings{}, nil
			}
			var entry struct {
				TLS  struct{ Incoming, Outgoing meshTLS }
				HTTP meshHTTP
			}
			err := c.get("/v1/config/mesh/mesh", nil, &entry)
			if status, _ := errors.AsType[api.StatusError](err); strings.Contains(status.Body, "invalid config entry kind") {
				lackedAt, err = time.Now(), nil
			} else if isNotFound(err) {
				err = nil
			}
			both := mesh.TLS{Incoming: entry.TLS.Incoming.settings("Incoming"), Outgoing: entry.TLS.Outgoing.settings("Outgoing")}
			return meshSettings{both, entry.HTTP.settings()}, err
		},
	}
}

func (m meshTLS) settings(direction string) (s mesh.TLSSettings) {
	refuse := func(key string, value any) mesh.TLSSettings {
		return mesh.TLSSettings{Refusal: fmt.Sprintf("the mesh config entry has TLS.%s.%s = %q, which this proxy cannot meet", direction, key, value)}
	}
	versions := map[string]uint16{
		"": 0, "TLS_AUTO": 0, "TLSv1_0": tls.VersionTLS10, "TLSv1_1": tls.VersionTLS11, "TLSv1_2": tls.VersionTLS12, "TLSv1_3": tls.VersionTLS13,
	}
	var known bool
	if s.MinVersion, known = versions[m.TLSMinVersion]; !known {
		return refuse("TLSMinVersion", m.TLSMinVersion)
	}
	if s.MaxVersion, known = versions[m.TLSMaxVersion]; !known || s.MaxVersion != 0 && s.MaxVersion < tls.VersionTLS12 {
		return refuse("TLSMaxVersion", m.TLSMaxVersion)
	}
	// Each list says what is permitted, so a part of it will do.
	for _, suite := range tls.CipherSuites() {
		if slices.Contains(m.CipherSuites, suite.Name) {
			s.CipherSuites = append(s.CipherSuites, suite.ID)
		}
	}
	if len(m.CipherSuites) > 0 && len(s.CipherSuites) == 0 {
		return refuse("CipherSuites", m.CipherSuites)
	}
	curves := map[string]tls.CurveID{
		"X25519MLKEM768": tls.X25519MLKEM768, "X25519": tls.X25519, "P-256": tls.CurveP256, "P-384": tls.CurveP384, "P-521": tls.CurveP521,
	}
	for _, name := range m.ECDHCurves {
		if curve, known := curves[name]; known {
			s.Curves = append(s.Curves, uint16(curve))
		}
	}
	if len(m.ECDHCurves) > 0 && len(s.Curves) == 0 {
		return refuse("ECDHCurves", m.ECDHCurves)
	}
	return s
}

func (b *builder) meshEntry() (mesh.TLS, mesh.HTTPSettings) {
	entry := ask(b.Watcher, meshEntryQuestion())
	if need(b, "read the mesh config entry", entry); !entry.known {
		return b.previous.TLS, b.previous.HTTP
	}
	for _, refusal := range []string{entry.value.tls.Incoming.Refusal, entry.value.tls.Outgoing.Refusal} {
		if refusal != "" {
			b.problemf("%s", refusal)
		}
	}
	return entry.value.tls, entry.value.http
}
