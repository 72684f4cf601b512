package cgroup

import (
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

// Package shim tests real cgroups, in a guest. These tests touch none.

func TestLayoutForEachGenerationOfNomad(t *testing.T) {
	v1 := func(cpuset string) Group {
		return Group{
			Freezer: root + "/freezer/nomad/a1.web", Memory: root + "/memory/nomad/a1.web", CPU: root + "/cpu/nomad/a1.web",
			CPUSet: root + cpuset,
		}
	}
	for _, c := range []struct {
		mode Mode
		path string
		want Group
	}{
		{V1, "/cpuset/nomad/shared", v1("/cpuset/nomad/shared")},
		{V1, "/cpuset/nomad/share", v1("/cpuset/nomad/share")},
		{V2, "/nomad.slice/a1.web.scope", Group{Unified: root + "/nomad.slice/a1.web.scope"}},
		{V2, "/nomad.slice/share.slice/a1.web.scope", Group{Unified: root + "/nomad.slice/share.slice/a1.web.scope"}},
	} {
		got, err := layout(c.mode, "a1", "web", root+c.path)
		if diff := cmp.Diff(c.want, got); diff != "" || err != nil {
			t.Errorf("%s %s: %v (-want +got):\n%s", c.mode, c.path, err, diff)
		}
	}
}

func TestCgroupThatOthersMayShareIsRefused(t *testing.T) {
	for _, c := range []struct {
		mode       Mode
		task, path string
	}{
		{V2, "web", root},
		{V2, "web", root + "/nomad.slice"},
		{V2, "web", root + "/nomad.slice/b2.web.scope"},
		{V2, "web", root + "/../a1.web.scope"},
		{V1, "x/../..", root + "/cpuset/nomad/share"},
	} {
		if g, err := layout(c.mode, "a1", c.task, c.path); err == nil {
			t.Errorf("%+v gave %+v, want an error", c, g)
		}
	}
}

func TestSettings(t *testing.T) {
	v1, v2 := Group{Memory: "m", CPU: "c", CPUSet: "share"}, Group{Unified: "u"}
	for _, c := range []struct {
		group     Group
		resources Resources
		want      string
	}{
		{v1, Resources{MemoryMB: 1}, "memory.limit_in_bytes=1048576 memory.swappiness=0"},
		{v1, Resources{MemoryMB: 1, MemoryMaxMB: 2}, "memory.limit_in_bytes=2097152 memory.swappiness=0 memory.soft_limit_in_bytes=1048576"},
		{v2, Resources{MemoryMB: 1, MemoryMaxMB: -1}, "memory.low=1048576"},
		{v1, Resources{CPUShares: 1}, "cpu.shares=2"},
		{v2, Resources{CPUShares: 1}, "cpu.weight=1"},
		{v2, Resources{CPUShares: 1 << 20}, "cpu.weight=10000"},
		{v1, Resources{CPUSet: "1"}, ""},
		{v2, Resources{CPUSet: "1"}, "cpuset.cpus=1"},
	} {
		var got []string
		for _, s := range c.group.settings(c.resources, curved) {
			if s.dir != "" {
				got = append(got, fmt.Sprint(s.file, "=", s.value))
			}
		}
		if strings.Join(got, " ") != c.want {
			t.Errorf("%+v: got %q, want %q", c.resources, got, c.want)
		}
	}
}

func TestCurrentCgroup(t *testing.T) {
	const membership = "3:cpuset:/a\n2:cpu,cpuacct:/b:c\n0::/d\n"
	for controller, want := range map[string]string{"cpuset": "/a", "cpu": "/b:c", "": "/d", "memory": "/"} {
		if got := currentCgroup(membership, controller); got != want {
			t.Errorf("controller %q: got %q, want %q", controller, got, want)
		}
	}
}

// The end-to-end suite holds the weights against raw_exec's, in a guest.
func TestWeightOnEachScale(t *testing.T) {
	for shares, want := range map[int64][2]int64{2: {1, 1}, 3: {1, 2}, 100: {4, 17}, 1024: {39, 100}, 2048: {79, 174}, 262143: {9999, 10000}, 262144: {10000, 10000}} {
		if got := [2]int64{linear.weight(shares), curved.weight(shares)}; got != want {
			t.Errorf("%d shares: got %v on the line and the curve, want %v", shares, got, want)
		}
	}
}

func TestProgramThatIsNotNomadGetsTheCurrentScale(t *testing.T) {
	for _, path := range []string{"/proc/self/exe", "/bin/sh", "/no/such/program"} {
		if scaleOfProgram(path) != curved {
			t.Errorf("%s got the old scale", path)
		}
	}
}
