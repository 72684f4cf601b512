package mesh

import (
	"cmp"
	"time"
)

// Ejection is an upstream's passive health check. What is not set has Consul's default.
type Ejection struct {
	// Failures is for 5xx responses and requests that get none, and GatewayFailures for
	// the latter with 502 to 504.
	Failures        Threshold `json:"failures,omitzero"`
	GatewayFailures Threshold `json:"gateway_failures,omitzero"`
	// BaseTime is multiplied by the instance's recent ejections, of which one is forgotten
	// for each Interval that it has been back.
	BaseTime time.Duration `json:"base_time_ns,omitempty"`
	Interval time.Duration `json:"interval_ns,omitempty"`
	// MaxPercent of a target's instances may be out at once, or one if that is more.
	MaxPercent *int `json:"max_percent,omitempty"`
}

// Threshold says after how many failures in a row an instance is ejected, and with what
// chance in percent.
type Threshold struct {
	Count   int  `json:"count,omitempty"`
	Percent *int `json:"percent,omitempty"`
}

const maxEjection = 5 * time.Minute

func orDefault(value *int, byDefault int) int { return *cmp.Or(value, &byDefault) }

// reached starts the count again when it reaches the threshold.
func (t Threshold) reached(count *int, failed bool, defaultPercent, roll int) bool {
	if *count++; failed && *count < cmp.Or(t.Count, 5) {
		return false
	}
	*count = 0
	return failed && roll < orDefault(t.Percent, defaultPercent)
}

// Health is what a proxy has seen of one instance's responses.
type Health struct {
	failures, gatewayFailures, ejections int
	ejectedUntil                         time.Time
}

// Ejected reports whether the instance is out.
func (h *Health) Ejected(now time.Time) bool { return now.Before(h.ejectedUntil) }

// Record takes the outcome of one request, and reports whether the instance is due for
// ejection. roll is random, from 0 to 99.
func (e Ejection) Record(h *Health, failed, gatewayFailed bool, roll int) bool {
	byFailures := e.Failures.reached(&h.failures, failed, 100, roll)
	return e.GatewayFailures.reached(&h.gatewayFailures, gatewayFailed, 0, roll) || byFailures
}

// Eject takes an instance out, unless too many of its target's instances are. It returns for how long.
func (e Ejection) Eject(h *Health, now time.Time, ejected, instances int) time.Duration {
	percent := orDefault(e.MaxPercent, 10)
	if h.Ejected(now) || percent == 0 || ejected >= max(instances*percent/100, 1) {
		return 0
	}
	forgotten := now.Sub(h.ejectedUntil) / cmp.Or(e.Interval, 10*time.Second)
	h.ejections = int(max(int64(h.ejections)-int64(forgotten), 0)) + 1
	base := cmp.Or(e.BaseTime, 30*time.Second)
	duration := min(base*time.Duration(h.ejections), max(base, maxEjection))
	h.ejectedUntil = now.Add(duration)
	return duration
}
