package main

import (
	"encoding/xml"
	"strings"
	"testing"
)

func TestReportJudgesMediansAgainstGoals(t *testing.T) {
	m := measure{`"A" & <B>`, "ms", []goal{{bothIssuers, rawExec.name, 0.5}, {bothIssuers, threeTemplates.name, 1}, {bothIssuers, "", 20}}}
	r := &report{}
	for name, samples := range map[string][]float64{
		rawExec.name: {100, 40, 20}, leafAgent.name: {30, 10, 1000, 5}, leafServers.name: {21},
	} {
		for _, sample := range samples {
			r.add(t, m, name, sample)
		}
	}
	var printed strings.Builder
	if err := r.print(&printed); err != nil {
		t.Fatal(err)
	}
	const want = "leaf, agent 20 ms (5 to 1000, n=4) 0.5 of raw_exec, goal 0.5: met; goal 20 ms: met " +
		"leaf, servers 21 ms (21 to 21, n=1) 0.525 of raw_exec, goal 0.5: MISSED; goal 20 ms: MISSED " +
		"raw_exec 40 ms (20 to 100, n=3)"
	if got := strings.Join(strings.Fields(printed.String()), " "); !strings.HasSuffix(got, want) {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	if err := xml.Unmarshal([]byte(r.chart()), new(struct{})); err != nil {
		t.Errorf("the chart is not XML: %v", err)
	}
}

func TestEveryRoundRunsEveryContenderOnce(t *testing.T) {
	var order []string
	(&bench{rounds: 4}).interleave([]contender{{name: "a"}, {name: "b"}, {name: "c"}}, func(c contender) { order = append(order, c.name) })
	if got := strings.Join(order, ""); got != "abc"+"bca"+"cab"+"cba" {
		t.Errorf("got %s", got)
	}
}
