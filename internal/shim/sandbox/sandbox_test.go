package sandbox

import (
	"strings"
	"testing"

	ll "github.com/landlock-lsm/go-landlock/landlock/syscall"
)

// Package shim tests the sandbox on real processes. These tests cover what no
// one kernel or host can show.

// A kernel refuses a ruleset that names a right which it does not know.
func TestRulesetHoldsWhatEachABIKnows(t *testing.T) {
	for abi, want := range map[int]ll.RulesetAttr{
		1:  {HandledAccessFS: 1<<13 - 1},
		2:  {HandledAccessFS: 1<<14 - 1},
		3:  {HandledAccessFS: 1<<15 - 1},
		4:  {HandledAccessFS: 1<<15 - 1},
		5:  {HandledAccessFS: 1<<16 - 1},
		6:  {HandledAccessFS: 1<<16 - 1, Scoped: ll.ScopeSignal},
		99: {HandledAccessFS: 1<<16 - 1, Scoped: ll.ScopeSignal},
	} {
		if got := rulesetFor(abi); got != want {
			t.Errorf("ABI %d: got %+v, want %+v", abi, got, want)
		}
	}
}

func TestResolvConfTakesWhatTheJobLeftOutFromTheHost(t *testing.T) {
	const host = "# comment\nnameserver 10.0.0.1\r\nnameserver ::1\ndomain old\nsearch a b\noptions edns0\noptions rotate"
	for want, dns := range map[string]DNS{
		"nameserver 10.0.0.1\nnameserver ::1\nsearch a b\noptions edns0 rotate\n": {},
		"nameserver 10.9.9.9\nsearch a b\noptions edns0 rotate\n":                 {Servers: []string{"10.9.9.9"}},
		"nameserver 10.0.0.1\nnameserver ::1\nsearch c\noptions ndots:2\n":        {Searches: []string{"c"}, Options: []string{"ndots:2"}},
	} {
		if got, err := dns.render(host); got != want || err != nil {
			t.Errorf("%+v: got %q, %v, want %q", dns, got, err, want)
		}
	}
}

func TestBadDNSSettingsAreRefused(t *testing.T) {
	for want, dns := range map[string]DNS{
		"not an IP address": {Servers: []string{"dns.example.test"}},
		"control character": {Searches: []string{"a\nnameserver 10.6.6.6"}},
	} {
		if _, err := dns.render(""); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want an error with %q", dns, err, want)
		}
	}
}
