package config

import (
	"fmt"
	"io/fs"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

const maxDuration = 24 * time.Hour

// oneOf returns a parser that takes the choices in any case.
func oneOf[T ~string](choices ...T) func(string) (T, error) {
	return func(text string) (T, error) {
		for _, choice := range choices {
			if strings.EqualFold(text, string(choice)) {
				return choice, nil
			}
		}
		return "", errfix.With(fmt.Errorf("%.64q is not known", text), fmt.Sprintf("write one of %q", choices))
	}
}

func parseDuration(text string) (time.Duration, error) {
	duration, err := time.ParseDuration(strings.ReplaceAll(text, " ", ""))
	if err != nil {
		if _, err := strconv.ParseUint(text, 10, 64); err == nil {
			return 0, errfix.With(fmt.Errorf("%s has no unit", text),
				fmt.Sprintf("write %q for seconds or %q for minutes", text+"s", text+"m"))
		}
		return 0, errfix.With(fmt.Errorf("%.64q is not a duration", text), `write one such as "500ms", "30s", "5m" or "1h"`)
	}
	if duration < 0 || duration > maxDuration {
		return 0, errfix.With(fmt.Errorf("%.64q is out of range", text),
			fmt.Sprintf("write a duration from 0s to %.0fh", maxDuration.Hours()))
	}
	return duration, nil
}

func parseTimeout(text string) (time.Duration, error) {
	duration, err := parseDuration(text)
	if err == nil && duration == 0 {
		return 0, errfix.With(fmt.Errorf("%.64q leaves no time at all", text), `write a duration such as "30s"`)
	}
	return duration, err
}

// ParseSignal reads a signal's name in any case, with or without "SIG", or its
// number.
func ParseSignal(name string) (syscall.Signal, error) {
	short := strings.TrimPrefix(strings.ToUpper(strings.TrimSpace(name)), "SIG")
	if number, err := strconv.ParseUint(short, 10, 8); err == nil && unix.SignalName(syscall.Signal(number)) != "" {
		return syscall.Signal(number), nil
	}
	if short == "IOT" { // Nomad's other name for SIGABRT
		return syscall.SIGIOT, nil
	}
	if signal := unix.SignalNum("SIG" + short); signal != 0 {
		return signal, nil
	}
	return 0, errfix.With(fmt.Errorf("%.64q is not a signal", name), `write a name such as "SIGHUP" or "SIGUSR2"`)
}

func parseReloadSignal(name string) (syscall.Signal, error) {
	signal, err := ParseSignal(name)
	if signal == syscall.SIGKILL || signal == syscall.SIGSTOP {
		return 0, errfix.With(fmt.Errorf("no program can reload on %s", unix.SignalName(signal)),
			`name the signal that it handles, or set change_mode = "restart"`)
	}
	return signal, err
}

// parseKeyPerms reads octal digits. HCL1 turns an unquoted 0600 into 384, but
// no allowed mode turns into the digits of another, so that is refused and not
// misread.
func parseKeyPerms(text string) (fs.FileMode, error) {
	mode, err := strconv.ParseUint(strings.TrimPrefix(text, "0o"), 8, 32)
	if err != nil || mode&^0o644 != 0 || mode&0o400 == 0 {
		return 0, errfix.With(fmt.Errorf("%.64q is not a mode within 0644 that the owner can read", text),
			`write one in quotes, such as "0600" or "0640"`)
	}
	return fs.FileMode(mode), nil
}

func parseAbsolutePath(text string) (string, error) {
	if !filepath.IsAbs(text) {
		return "", errfix.With(fmt.Errorf("%.256q is not an absolute path", text), `start it with "/"`)
	}
	return filepath.Clean(text), nil
}

func parseUnveil(text string) (sandbox.Unveil, error) {
	modes, path, _ := strings.Cut(text, ":")
	modes, path = strings.ToLower(strings.TrimSpace(modes)), strings.TrimSpace(path)
	if modes == "" || strings.Trim(modes, "rwxc") != "" || !filepath.IsAbs(path) {
		return sandbox.Unveil{}, errfix.With(fmt.Errorf("%.256q is not MODES:/absolute/path", text),
			`write "r:/srv/www", with any of r (read), w (write), x (execute) and c (create)`)
	}
	return sandbox.Unveil{
		Path:    filepath.Clean(path),
		Read:    strings.Contains(modes, "r"),
		Write:   strings.Contains(modes, "w"),
		Execute: strings.Contains(modes, "x"),
		Create:  strings.Contains(modes, "c"),
	}, nil
}
