package supervisor

import (
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
)

// Package shim tests the supervisor with real processes.

func TestWhenAReloadSignalMayBeSent(t *testing.T) {
	for _, c := range []struct {
		sig  unix.Signal
		age  time.Duration
		d    disposition
		want string
	}{
		{unix.SIGHUP, time.Second, handled, "not yet ready"},
		{unix.SIGHUP, protocol.SettleTime, handled, ""},
		{unix.SIGHUP, protocol.SettleTime, unhandled, "not yet ready"},
		{unix.SIGHUP, handlerTimeout, unhandled, "change_signal"},
		{unix.SIGHUP, handlerTimeout, allBlocked, "not yet ready"},
		{unix.SIGWINCH, protocol.SettleTime, allBlocked, ""},
		{unix.SIGWINCH, protocol.SettleTime, unhandled, ""},
		{unix.SIGTERM, protocol.SettleTime, unhandled, "not yet ready"},
		{unix.SIGTERM, handlerTimeout, unhandled, ""},
	} {
		if err := mayNotify(c.sig, c.age, c.d); (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}

func TestDispositionOfSIGHUP(t *testing.T) {
	for _, c := range []struct {
		name                     string
		blocked, ignored, caught string
		want                     disposition
	}{
		{"an idle shell", "0", "0", "10002", unhandled},
		{"a shell that is starting a command", "fffffffe7ffbfeff", "0", "10002", allBlocked},
		{"the same with a trap", "fffffffe7ffbfeff", "0", "10003", handled},
		{"a program under nohup", "0", "1", "0", handled},
		{"a program that reads chosen signals from a signalfd", "4003", "0", "0", handled},
	} {
		status := "Name:\tsh\nSigBlk:\t" + c.blocked + "\nSigIgn:\t" + c.ignored + "\nSigCgt:\t" + c.caught + "\n"
		if got := dispositionIn(status, unix.SIGHUP); got != c.want {
			t.Errorf("%s: got %v, want %v", c.name, got, c.want)
		}
	}
}

func TestBlockingEverySignalCountsOnlyWhenItLasts(t *testing.T) {
	start := time.Now()
	p := mainProcess{startedAt: start}
	look := func(what string, at time.Duration, seen, want disposition) {
		t.Helper()
		if got := p.trackBlocking(seen, start.Add(at)); got != want {
			t.Errorf("%s: got %v, want %v", what, got, want)
		}
	}
	look("the first look", time.Hour, allBlocked, allBlocked)
	look("too soon", time.Hour+blockTimeout-time.Second, allBlocked, allBlocked)
	look("after the timeout", time.Hour+blockTimeout, allBlocked, handled)
	look("the next reload", 2*time.Hour, allBlocked, handled)
	look("unblocked", 3*time.Hour, unhandled, unhandled)
	look("blocked again", 4*time.Hour, allBlocked, allBlocked)
	p.startedAt = start.Add(5 * time.Hour)
	look("a new process", 6*time.Hour, allBlocked, allBlocked)
}
