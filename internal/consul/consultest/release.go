package consultest

import (
	"testing"
	"time"
)

// Release is how one line of Consul's releases caches leaves. Each is modelled
// on upstream's source.
type Release struct {
	Name string

	// sharesLeaves means that all tokens get the same cached leaf.
	sharesLeaves bool
	// renewsUnasked means that the agent renews every leaf in the background.
	renewsUnasked bool
	// refreshEndsWithWait means that the refresh which a request begins lasts
	// only for the request's wait, and not for ten minutes.
	refreshEndsWithWait bool
	// ignoresHangUp means that a request for a leaf keeps its connection until
	// its wait ends, even if the client has left.
	ignoresHangUp bool
	// namesDefaultPolicy means that replies have X-Consul-Default-ACL-Policy.
	namesDefaultPolicy bool
	// explainsRefusals means that an ACL error has more than its bare name.
	explainsRefusals bool
}

var (
	// Consul17 follows agent/cache and agent/cache-types of 1.7.3.
	Consul17 = Release{Name: "1.7", renewsUnasked: true, ignoresHangUp: true}
	// Consul111 follows the same packages of 1.11.11.
	Consul111 = Release{Name: "1.11", namesDefaultPolicy: true}
	// Consul116 follows agent/leafcert, which came in 1.16, as it is in 1.21.5.
	// A new agent acts as this one.
	Consul116 = Release{Name: "1.16", sharesLeaves: true, refreshEndsWithWait: true, namesDefaultPolicy: true, explainsRefusals: true}
)

// OnEachRelease runs a test in parallel with a new agent of each release.
func OnEachRelease(t *testing.T, test func(*testing.T, *Agent)) {
	for _, release := range []Release{Consul17, Consul111, Consul116} {
		t.Run(release.Name, func(t *testing.T) {
			t.Parallel()
			a := NewAgent(t)
			a.SetRelease(release)
			test(t, a)
		})
	}
}

// SetRelease makes the agent act as that release. Call it before any request.
func (a *Agent) SetRelease(release Release) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.release = release
}

// Release returns the release that the agent acts as.
func (a *Agent) Release() Release {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.release
}

// SetRotationDelay supplies the delay with which a refresh replaces a leaf from
// an old root. Consul draws it at random below 30 s; the default here is none.
func (a *Agent) SetRotationDelay(draw func() time.Duration) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.rotationDelay = draw
}
