package policy

import (
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
)

const (
	periodic   = "/periodic-1798502400"
	dispatched = "/dispatch-1798502400-0a1b2c3d"
)

func TestOneRuleCoversAJobsLaunchesAndNoOtherJob(t *testing.T) {
	p := pluginConfig(t, servers+`require_rule = true
		allow { namespace = "prod" job = "cron" services = ["{job}"] dns_names = ["{job}.example.com"] }`)
	const refused = "no allow rule"
	for id, want := range map[string]string{
		"cron":                         "",
		"cron" + periodic:              "",
		"cron" + dispatched:            "",
		"cron" + dispatched + periodic: "",

		"cron/dispatch-order-17-1798502400-0a1b2c3d":       "",
		"cron/dispatch-a/periodic-1\n-1798502400-0a1b2c3d": "",

		"cron2":                            refused,
		"cron2" + periodic:                 refused,
		"cron/other":                       refused,
		"cron/other" + dispatched:          refused,
		"cron/periodic-":                   refused,
		"cron/periodic-report":             refused,
		"cron" + periodic + "x":            refused,
		"cron" + periodic + "\n":           refused,
		"cron" + periodic + periodic:       refused,
		"cron" + periodic + dispatched:     refused,
		"cron/dispatch-mail":               refused,
		"cron/dispatch-mail" + periodic:    refused,
		"cron/dispatch-mail" + dispatched:  refused,
		"cron/dispatch-1798502400":         refused,
		"other/dispatch-cron" + dispatched: refused,
		"other" + dispatched + "/cron":     refused,
		periodic:                           refused,
	} {
		_, err := decide(p, nomad.Task{Namespace: "prod", JobID: id}, asks("cron", "cron.example.com"))
		wantError(t, id, err, want)
	}
}

func TestDispatchPrefixCannotChooseTheParent(t *testing.T) {
	p := pluginConfig(t, `require_rule = true allow { namespace = "prod" job = "low/dispatch-high" services = ["db"] }`)
	// The job "low", dispatched with the prefix "high/dispatch".
	_, err := decide(p, nomad.Task{Namespace: "prod", JobID: "low/dispatch-high" + dispatched}, asks("db"))
	wantError(t, "the launch", err, "no allow rule")
}

func TestRulesMayAlsoNameTheLaunchItself(t *testing.T) {
	for _, pattern := range []string{"cron/*", "cron/dispatch-*", "cron" + dispatched + periodic} {
		p := pluginConfig(t, `require_rule = true allow { namespace = "prod" job = "`+pattern+`" services = ["db"] }`)
		_, err := decide(p, nomad.Task{Namespace: "prod", JobID: "cron" + dispatched + periodic}, asks("db"))
		wantError(t, pattern, err, "")
	}
}

func TestSuggestedRuleNamesTheParent(t *testing.T) {
	for _, job := range []nomad.Task{
		{JobID: "cron" + periodic},
		{JobID: "cron" + dispatched},
		{JobID: "cron/dispatch-*-1798502400-0a1b2c3d"},
		{JobID: "cron" + dispatched + periodic},
		{JobID: "cron" + dispatched + periodic, ParentJobID: "cron" + dispatched},
	} {
		job.Namespace = "prod"
		_, err := decide(pluginConfig(t, "require_rule = true"), job, asks("db"))
		wantError(t, job, err, `allow { namespace = "prod" job = "cron" services = ["db"] }`)
	}
}
