// Package rlimit reads resource limits as a job writes them, and sets them on a
// process. They are the limits of setrlimit(2), which a shell calls ulimit.
package rlimit

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// Unlimited is the value of a limit that limits nothing.
const Unlimited = unix.RLIM_INFINITY

var resources = map[string]int{
	"as": unix.RLIMIT_AS, "core": unix.RLIMIT_CORE, "cpu": unix.RLIMIT_CPU, "data": unix.RLIMIT_DATA,
	"fsize": unix.RLIMIT_FSIZE, "locks": unix.RLIMIT_LOCKS, "memlock": unix.RLIMIT_MEMLOCK, "msgqueue": unix.RLIMIT_MSGQUEUE,
	"nice": unix.RLIMIT_NICE, "nofile": unix.RLIMIT_NOFILE, "nproc": unix.RLIMIT_NPROC, "rss": unix.RLIMIT_RSS,
	"rtprio": unix.RLIMIT_RTPRIO, "rttime": unix.RLIMIT_RTTIME, "sigpending": unix.RLIMIT_SIGPENDING, "stack": unix.RLIMIT_STACK,
}

// Limit is one line of a ulimit block. Task handles hold it as JSON, so the tags
// are a stored format.
type Limit struct {
	Name string `json:"name"`
	Soft uint64 `json:"soft"`
	Hard uint64 `json:"hard"`
}

// Parse reads "SOFT:HARD", or one value for both.
func Parse(name, text string) (Limit, error) {
	limit := Limit{Name: strings.ToLower(name)}
	if _, known := resources[limit.Name]; !known {
		return Limit{}, errfix.With(errors.New("unknown limit"), "the limits are "+strings.Join(slices.Sorted(maps.Keys(resources)), ", "))
	}
	soft, hard, hasBoth := strings.Cut(text, ":")
	if !hasBoth {
		hard = soft
	}
	var softErr, hardErr error
	limit.Soft, softErr = parseValue(soft)
	limit.Hard, hardErr = parseValue(hard)
	switch {
	case softErr != nil || hardErr != nil:
		return Limit{}, errfix.With(fmt.Errorf("%.64q is not a limit", text), `write a number with no unit, "SOFT:HARD" or "unlimited"`)
	case limit.Soft > limit.Hard:
		return Limit{}, errfix.With(fmt.Errorf("%.64q has a soft limit above its hard limit", text), `write the soft one first, as in "4096:8192"`)
	}
	return limit, nil
}

func parseValue(text string) (uint64, error) {
	if text = strings.ToLower(strings.TrimSpace(text)); text == "-1" || text == "unlimited" || text == "infinity" {
		return Unlimited, nil
	}
	return strconv.ParseUint(text, 10, 64)
}

func format(value uint64) string {
	if value == Unlimited {
		return "unlimited"
	}
	return strconv.FormatUint(value, 10)
}

// Check refuses a limit above this process's hard limit, which is the Nomad agent's.
func Check(limits []Limit) error {
	for _, limit := range limits {
		var own unix.Rlimit
		if err := unix.Getrlimit(resources[limit.Name], &own); err != nil {
			return fmt.Errorf("read the agent's limit on %s: %w", limit.Name, err)
		}
		if limit.Hard > own.Max {
			return errfix.JobErrorf("ulimit.%s: %s is above the Nomad agent's hard limit of %s; lower it, or raise Limit%s in the agent's systemd unit",
				limit.Name, format(limit.Hard), format(own.Max), strings.ToUpper(limit.Name))
		}
	}
	return nil
}
