package config

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/rlimit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

func decodeUlimits(s *section) []rlimit.Limit {
	var limits []rlimit.Limit
	block := s.block("ulimit")
	for _, name := range slices.Sorted(maps.Keys(block.texts)) {
		if !block.has(name) {
			continue
		}
		limit, err := rlimit.Parse(name, block.text(name))
		if err == nil && slices.ContainsFunc(limits, func(other rlimit.Limit) bool { return other.Name == limit.Name }) {
			err = errRepeated
		}
		block.check(name, err)
		limits = append(limits, limit)
	}
	return limits
}

var errRepeated = errfix.With(errors.New("is set twice"), "keep one")

// parsePidsLimit returns 0 for no limit, which Docker's users write as 0 or -1.
func parsePidsLimit(text string) (int64, error) {
	limit, err := strconv.ParseInt(text, 10, 64)
	if err != nil || limit < -1 || limit > cgroup.MaxPids {
		return 0, errfix.With(fmt.Errorf("%.64q is not a number of processes", text), fmt.Sprintf("write one from 1 to %d, or 0 for no limit", cgroup.MaxPids))
	}
	return max(limit, 0), nil
}
