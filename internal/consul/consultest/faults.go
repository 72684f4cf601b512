package consultest

import (
	"errors"
	"fmt"
	"net/http"
	"time"

	"golang.org/x/time/rate"
)

// Faults are what is wrong with a fake. The zero value is a healthy Consul.
type Faults struct {
	// LeafDelay holds back each reply that carries a leaf.
	LeafDelay time.Duration
	// Leaf spoils each leaf that is handed out.
	Leaf LeafFault
	// LeafReply and RootsReply spoil the agent's HTTP replies.
	LeafReply, RootsReply ReplyFault
	// EmptyRoots answers as Consul before 1.10.4 does until its CA exists.
	EmptyRoots bool
	ConnectOff bool
	// NoLeader fails the servers' reads and signings. The agent still serves
	// the leaves in its cache.
	NoLeader bool
	// NoServers cuts the agent off from its servers, so stale reads fail too.
	NoServers bool
	// AgentWithoutACLs leaves ACLs off in the agent's own configuration, whether
	// or not the servers enforce them.
	AgentWithoutACLs bool
	// OldTrustDomain has the agent ask for leaves of a cluster that is gone.
	OldTrustDomain bool
	// TooManyRequests answers everything with status 429.
	TooManyRequests bool
	// SignsPerSecond is the datacenter's signing limit, if not zero. A request
	// waits its turn, and is refused if that would take over half a second.
	SignsPerSecond int
	// Silent leaves each HTTP request that arrives unanswered for good.
	Silent bool
	// HangAfterWatch acts as Consul 1.9.14 to 1.12.0 do: after any blocking
	// query for a leaf, a request for it without an index waits ten minutes.
	HangAfterWatch bool
}

// LeafFault is a way for a leaf to be wrong.
type LeafFault string

// The leaf faults.
const (
	Expired      LeafFault = "expired"
	WrongKey     LeafFault = "wrong key"
	OtherService LeafFault = "other service"
	// ForeignChain is signed by an unlisted root of the same trust domain.
	ForeignChain LeafFault = "foreign chain"
	ExtraName    LeafFault = "extra name"
)

// ReplyFault is a way for a reply with status 200 to be wrong.
type ReplyFault string

// The reply faults.
const (
	CutShort ReplyFault = "cut short"
	// Oversized is valid JSON of 8 MiB, with no length announced.
	Oversized ReplyFault = "oversized"
	NotJSON   ReplyFault = "not JSON"
)

// Consul's own words.
//
//nolint:staticcheck // hence the capitals
var (
	errDenied       = errors.New("Permission denied")
	errUnknownToken = errors.New("ACL not found")
	errRateLimit    = errors.New("Rate limit reached, try again later")
	errNoLeader     = errors.New("No cluster leader")
	errNoServers    = errors.New("No known Consul servers")
	errConnectOff   = errors.New("Connect must be enabled in order to use this endpoint")
	errNoCA         = errors.New("internal error: CA provider is nil")
	errCAUnready    = errors.New("CA is uninitialized and unable to sign certificates yet: provider is nil")
)

// SetFaults replaces the faults of the agent and its servers. Watches of the
// roots end at once, so that a fault is noticed.
func (a *Agent) SetFaults(faults Faults) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.faults, a.limiter = faults, nil
	if n := faults.SignsPerSecond; n > 0 {
		a.limiter = rate.NewLimiter(rate.Limit(n), 1)
	}
	close(a.faultsChanged)
	a.faultsChanged = make(chan struct{})
}

func (a *Agent) currentFaults() (Faults, <-chan struct{}) {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.faults, a.faultsChanged
}

// readError returns why no server can answer a read, or nil.
func (f Faults) readError(r *http.Request) error {
	switch {
	case f.NoServers:
		return errNoServers
	case f.NoLeader && !r.URL.Query().Has("stale"):
		return errNoLeader
	}
	return nil
}

// admitSigning decides as the leader does, and returns when the signing has its
// turn. The caller holds a.mu.
func (a *Agent) admitSigning(token, service string) (turn time.Time, err error) {
	err = a.authorize(token, service)
	switch {
	case a.faults.NoServers:
		return turn, errNoServers
	case a.faults.ConnectOff:
		err = errConnectOff
	case a.faults.NoLeader:
		err = errNoLeader
	case a.faults.EmptyRoots && a.release != Consul17:
		err = errCAUnready
	case a.faults.EmptyRoots:
		err = errNoCA
	case err == nil:
		turn, err = takeTurn(a.limiter)
	}
	if err != nil {
		return turn, fmt.Errorf("rpc error making call: %w", err)
	}
	return turn, nil
}

func takeTurn(limiter *rate.Limiter) (time.Time, error) {
	const longestQueue = 500 * time.Millisecond
	now := time.Now()
	if limiter == nil {
		return now, nil
	}
	reservation := limiter.ReserveN(now, 1)
	if reservation.DelayFrom(now) > longestQueue {
		reservation.CancelAt(now)
		return now, errRateLimit
	}
	return now.Add(reservation.DelayFrom(now)), nil
}
