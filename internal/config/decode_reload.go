package config

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"syscall"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

const (
	defaultRestartTimeout = 10 * time.Second
	defaultScriptTimeout  = 30 * time.Second
	defaultCheckTimeout   = 30 * time.Second
	minStagger            = time.Second
)

func decodeReload(s *section, task *Task) {
	parseMode := oneOf(ChangeRestart, ChangeSignal, ChangeScript, ChangeNoop)
	task.ChangeMode, task.RootsChangeMode = value(s, "change_mode", ChangeNoop, parseMode), value(s, "roots_change_mode", "", parseMode)
	modes := task.Modes()
	task.ReloadCheck = decodeReloadCheck(s)
	needsCommand := func(key, verb string, isSet bool) {
		if isSet && task.Command == "" {
			s.check(key, errfix.With(errors.New("has no effect without a command"), fmt.Sprintf("to %s another task, set %s in its deliver block", verb, key)))
		}
	}
	needsCommand("change_mode", "reload", modes.Leaf != ChangeNoop)
	needsCommand("roots_change_mode", "reload", modes.Roots != ChangeNoop)
	needsCommand("reload_check", "check", task.ReloadCheck != nil)
	// A program behind a proxy, or one that has the Workload API, seldom reads the files.
	if task.Command != "" && task.Proxy == nil && !task.WorkloadAPI {
		s.require("change_mode", `say how the program learns of a renewed certificate: "signal" sends it change_signal, `+
			`"restart" restarts it, "script" runs change_script, and "noop" suits one that rereads the files itself`)
	}

	task.ChangeSignal = decodeChangeSignal(s, modes)

	task.RestartSignal = value(s, "restart_signal", syscall.SIGTERM, ParseSignal)
	task.RestartTimeout = value(s, "restart_timeout", defaultRestartTimeout, parseDuration)
	if !modes.Has(ChangeRestart) {
		s.refuse(`change_mode = "restart"`, "restart_signal", "restart_timeout")
	}

	if !modes.Has(ChangeScript) {
		s.refuse(`change_mode = "script"`, "change_script")
		return
	}
	s.require("change_script", `change_mode = "script" needs change_script { command = "..." }`)
	script := s.block("change_script")
	script.require("command", "name the program that makes the task reload")
	task.ChangeScript = &Script{
		Command: script.text("command"),
		Args:    arguments(script),
		Timeout: value(script, "timeout", defaultScriptTimeout, parseTimeout),
	}
}

func decodeChangeSignal(s *section, modes Modes) syscall.Signal {
	if !modes.Has(ChangeSignal) {
		s.refuse(`change_mode = "signal"`, "change_signal")
	}
	return value(s, "change_signal", syscall.SIGHUP, parseReloadSignal)
}

func decodeSplay(s *section, task *Task) {
	if !s.has("splay") {
		return
	}
	splay := value(s, "splay", 0, parseDuration)
	task.Splay = &splay
	// A splay of zero asks for no delay, which is what happens.
	if !task.anyProgram(Modes.Reloads) && splay > 0 {
		s.refuse(`a change_mode other than "noop"`, "splay")
	}
}

func decodeStagger(s *section, task *Task) {
	if task.Stagger = value(s, "stagger", 0, parseDuration); task.Stagger == 0 {
		s.refuse("stagger", "stagger_slot")
		return
	}
	if !task.anyProgram(func(m Modes) bool { return m.Has(ChangeRestart) }) {
		s.refuse(`"restart" as a change_mode or a roots_change_mode`, "stagger")
	}
	splay, slots := task.SplayFor(ChangeRestart), task.StaggerSlots()
	switch {
	case task.Stagger < minStagger:
		s.check("stagger", errfix.With(fmt.Errorf("%s is shorter than %s", task.Stagger, minStagger), "write the time that one replica needs to stop, start and be ready"))
	case slots < 2:
		s.check("stagger", errfix.With(fmt.Errorf("a splay of %s has no room for two slots of %s", splay, task.Stagger), "raise splay to stagger times the number of replicas"))
	}
	task.StaggerSlot = value(s, "stagger_slot", nil, func(text string) (*int, error) {
		slot, err := strconv.Atoi(text)
		if err != nil || slot < 0 || slot >= slots {
			return nil, errfix.With(fmt.Errorf("%.64q is not one of the %d slots of %s in a splay of %s", text, slots, task.Stagger, splay),
				fmt.Sprintf("write a number from 0 to %d, or raise splay", slots-1))
		}
		return &slot, nil
	})
}

func decodeReloadCheck(s *section) *ReloadCheck {
	if !s.has("reload_check") {
		return nil
	}
	block := s.block("reload_check")
	block.require("address", `give the address on which the program serves TLS, as in address = "${NOMAD_ADDR_https}"`)
	return &ReloadCheck{
		Address: value(block, "address", netip.AddrPort{}, parseCheckAddress),
		Timeout: value(block, "timeout", defaultCheckTimeout, parseTimeout),
	}
}

// parseCheckAddress also takes a listener's spelling of every address, which includes loopback.
func parseCheckAddress(text string) (netip.AddrPort, error) {
	a, err := parseLocalAddress(text)
	if errors.Is(err, address.ErrNotAddress) || a.IsSocket() {
		err = errfix.With(fmt.Errorf("%.128q is not a TCP address", text), `write a port, or an IP address and a port such as "${NOMAD_ADDR_https}"`)
	}
	if !a.IP.IsValid() || a.IP.IsUnspecified() {
		a.IP = address.Loopback
	}
	return netip.AddrPortFrom(a.IP, a.Port), err
}
