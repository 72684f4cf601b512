package watch

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
)

// proxyConfig is a free-form map, which Consul reads leniently: a number may be in
// quotes, and a block may be a list of one.
type proxyConfig map[string]json.RawMessage

func (c proxyConfig) text(key string) (text string) {
	if raw := c[key]; json.Unmarshal(raw, &text) != nil {
		return string(raw)
	}
	return text
}

func (c proxyConfig) number(key string) (int, error) {
	number, err := strconv.ParseUint(cmp.Or(c.text(key), "0"), 10, 31)
	if err != nil {
		return 0, fmt.Errorf("%s = %.32q is not a whole number", key, c.text(key))
	}
	return int(number), nil
}

func (c proxyConfig) block(key string) (block proxyConfig) {
	if list := []proxyConfig(nil); json.Unmarshal(c[key], &list) == nil && len(list) > 0 {
		return list[0]
	}
	_ = json.Unmarshal(c[key], &block) // it is absent
	return block
}

// checkOverrides refuses Envoy's own configuration, which may be what secures a service.
func (c proxyConfig) checkOverrides() error {
	harmless := []string{"envoy_tracing_json", "envoy_listener_tracing_json", "envoy_stats_config_json", "envoy_extra_stats_sinks_json", "envoy_extra_static_clusters_json"}
	for _, key := range slices.Sorted(maps.Keys(c)) {
		overrides := strings.HasPrefix(key, "envoy_") && (strings.HasSuffix(key, "_json") || strings.HasSuffix(key, "_json_tpl"))
		if overrides && c.text(key) != "" && !slices.Contains(harmless, key) {
			return unsupported("the Envoy override %.64s", key)
		}
	}
	return nil
}

// find returns the spelling under which a key is set. A job writes max_failures, and
// service-defaults MaxFailures.
func (c proxyConfig) find(key string) (spelled string, set bool) {
	plain := func(key string) string { return strings.ToLower(strings.ReplaceAll(key, "_", "")) }
	// In reverse, the job's own comes first.
	for _, spelled := range slices.Backward(slices.Sorted(maps.Keys(c))) {
		if plain(spelled) == plain(key) && string(c[spelled]) != "null" {
			return spelled, true
		}
	}
	return key, false
}

// settings reads the keys of a block in either spelling, and keeps the first error.
type settings struct {
	config proxyConfig
	err    *error
}

func (s settings) block(key string) settings {
	key, _ = s.config.find(key)
	return settings{s.config.block(key), s.err}
}

// optional is nil for a key that is not set.
func (s settings) optional(key string) *int {
	key, set := s.config.find(key)
	number, err := s.config.number(key)
	if !set {
		return nil
	}
	*s.err = cmp.Or(*s.err, err)
	return &number
}

func (s settings) number(key string) int { return *cmp.Or(s.optional(key), new(0)) }

func (s settings) milliseconds(key string) time.Duration {
	return time.Duration(s.number(key)) * time.Millisecond
}

func (s settings) duration(key string) time.Duration {
	var d duration
	if key, set := s.config.find(key); set && json.Unmarshal(s.config[key], &d) != nil {
		*s.err = cmp.Or(*s.err, fmt.Errorf("%s = %.32q is not a duration", key, s.config.text(key)))
	}
	return d.limit()
}

// ejection reads a passive_health_check block.
func (s settings) ejection() mesh.Ejection {
	return mesh.Ejection{
		Failures:        mesh.Threshold{Count: cmp.Or(s.number("consecutive_5xx"), s.number("max_failures")), Percent: s.optional("enforcing_consecutive_5xx")},
		GatewayFailures: mesh.Threshold{Count: s.number("consecutive_gateway_failure"), Percent: s.optional("enforcing_consecutive_gateway_failure")},
		BaseTime:        s.duration("base_ejection_time"), Interval: s.duration("interval"), MaxPercent: s.optional("max_ejection_percent"),
	}
}
