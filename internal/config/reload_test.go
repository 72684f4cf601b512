package config

import (
	"net/netip"
	"testing"
	"time"
)

const (
	program   = `service = "web" command = "app" `
	restarted = program + `change_mode = "restart" `
	sibling   = `service = "web" deliver { task = "db" owner = "1" change_mode = "noop" `
)

func TestRootsChangeModeEnablesTheKeysOfItsMode(t *testing.T) {
	for _, text := range []string{
		program + `change_mode = "noop" roots_change_mode = "Restart" restart_timeout = "1s" splay = "2m" stagger = "1m" stagger_slot = 1`,
		program + `change_mode = "noop" roots_change_mode = "signal" change_signal = "usr1"`,
		program + `change_mode = "signal" roots_change_mode = "script" change_script { command = "x" }`,
		sibling + `roots_change_mode = "restart" } stagger = "10s"`,
		sibling + `roots_change_mode = "signal" change_signal = "usr1" } splay = "1s"`,
		program + `change_mode = "noop" stagger = 0 stagger_slot = "" roots_change_mode = ""`,
	} {
		if _, err := DecodeTask(parse(t, text)); err != nil {
			t.Errorf("%s: %v", text, err)
		}
	}
}

func TestReloadCheckTakesAnAddressAsAListenerSpellsIt(t *testing.T) {
	for text, want := range map[string]string{
		`8443`: "127.0.0.1:8443", `":8443"`: "127.0.0.1:8443", `"0.0.0.0:8443"`: "127.0.0.1:8443", `"[::]:8443"`: "127.0.0.1:8443",
		`"localhost:8443"`: "127.0.0.1:8443", `" [::1]:8443 "`: "[::1]:8443", `"192.0.2.7:443"`: "192.0.2.7:443",
	} {
		task, err := DecodeTask(parse(t, sibling+`reload_check { address = `+text+` } }`))
		if err != nil || *task.Deliver[0].ReloadCheck != (ReloadCheck{netip.MustParseAddrPort(want), 30 * time.Second}) {
			t.Errorf("%s: %+v, %v; want %s", text, task.Deliver, err, want)
		}
	}
}

func TestReloadErrorsNameTheKeyAndTheFix(t *testing.T) {
	for text, want := range map[string]string{
		`service = "web" roots_change_mode = "restart"`:               "roots_change_mode: has no effect without a command; to reload another task",
		`service = "web" reload_check { address = 1 }`:                "reload_check: has no effect without a command; to check another task",
		program + `change_mode = "noop" roots_change_mode = "script"`: "change_script: is required",
		sibling + `roots_change_mode = "script" }`:                    `roots_change_mode: "script" is not known`,
		program + `change_mode = "signal" stagger = "1m"`:             `stagger: has no effect without "restart"`,
		restarted + `stagger = "3m"`:                                  "stagger: a splay of 5m0s has no room for two slots of 3m0s; raise splay",
		restarted + `stagger = "1m" splay = 0`:                        "no room for two slots",
		restarted + `stagger = "10ms"`:                                "stagger: 10ms is shorter than 1s",
		restarted + `stagger_slot = 1`:                                "stagger_slot: has no effect without stagger",
		restarted + `stagger = "1m" stagger_slot = 5`:                 `stagger_slot: "5" is not one of the 5 slots of 1m0s in a splay of 5m0s; write a number from 0 to 4`,
		restarted + `stagger = "1m" stagger_slot = -1`:                "is not one of the 5 slots",
		restarted + `reload_check {}`:                                 "reload_check.address: is required",
		restarted + `reload_check { address = "unix://a" }`:           "is not a TCP address",
		restarted + `reload_check { address = "web:443" }`:            `"web:443" is not a TCP address; write a port`,
		restarted + `reload_check { address = 1 timeout = 0 }`:        "reload_check.timeout: \"0\" leaves no time",
	} {
		_, err := DecodeTask(parse(t, text))
		wantError(t, text, err, want)
	}
}

func TestIndexBeyondTheSlotsSharesOneAndWarns(t *testing.T) {
	task := Task{Stagger: 2 * time.Minute}
	if slot, warning := task.SlotFor(1); slot != 1 || warning != "" {
		t.Errorf("index 1 has slot %d, %q", slot, warning)
	}
	if slot, warning := task.SlotFor(3); slot != 1 || warning == "" {
		t.Errorf("index 3 has slot %d, %q", slot, warning)
	}
}
