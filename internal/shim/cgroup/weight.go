package cgroup

import (
	"debug/buildinfo"
	"math"
	"os"
	"runtime/debug"
	"slices"
	"strconv"
	"sync"
)

// weightScale converts cpu.shares to cpu.weight. A weight counts only against
// those of other tasks, so ours must be on the same scale as Nomad's.
type weightScale int

const (
	// curved maps the default of 1024 shares to the default weight of 100. Nomad
	// has it from 1.11.1 on.
	curved weightScale = iota
	linear
)

// nomadsScale asks the binary of our parent, the Nomad client, since the plugin
// protocol does not carry Nomad's version.
var nomadsScale = sync.OnceValue(func() weightScale {
	return scaleOfProgram("/proc/" + strconv.Itoa(os.Getppid()) + "/exe")
})

// scaleOfProgram takes a program that it cannot place for a current Nomad.
func scaleOfProgram(path string) weightScale {
	info, err := buildinfo.ReadFile(path)
	if err != nil {
		return curved
	}
	uses := func(module string) bool {
		return slices.ContainsFunc(info.Deps, func(m *debug.Module) bool { return m.Path == module })
	}
	// The curve reached Nomad with the module that was split from runc.
	if uses("github.com/opencontainers/runc") && !uses("github.com/opencontainers/cgroups") {
		return linear
	}
	return curved
}

func (s weightScale) weight(shares int64) int64 {
	const maxWeight = 10000
	switch {
	case shares <= minShares:
		return 1
	case shares >= maxShares:
		return maxWeight
	case s == linear:
		return 1 + (shares-minShares)*(maxWeight-1)/(maxShares-minShares)
	}
	// On logarithmic axes, the parabola through (2, 1), (1024, 100) and (262144, 10000).
	x := math.Log2(float64(shares))
	return int64(math.Ceil(math.Pow(10, (x-1)*(x+126)/612)))
}
