package policy

import (
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
)

func TestWhoRuns(t *testing.T) {
	const (
		root     = 0
		ordinary = 54321 // has no account
	)
	for _, c := range []struct {
		client    uint32
		allowed   []string
		requested string
		filesOnly bool
		uid       uint32
		dynamic   bool
		err       string
	}{
		{client: root, uid: 65534},
		{client: root, allowed: []string{"root"}, requested: "root", uid: 0},
		{client: root, allowed: []string{"54321"}, requested: "54321", uid: 54321},
		{client: root, requested: "nomad-80001", uid: 80001, dynamic: true},
		{client: root, allowed: []string{"nomad-70000-79999"}, requested: "nomad-70000", uid: 70000, dynamic: true},
		{client: root, allowed: []string{"nobody"}, requested: "root", err: `allow_users = ["nobody", "root"]`},
		{client: root, requested: "root", filesOnly: true, err: "not allowed"},
		{client: root, requested: "0", err: "not allowed"},
		{client: root, requested: "nomad-0", err: "not allowed"},
		{client: root, requested: "nomad-080001", err: "not allowed"},
		{client: root, requested: "nomad-4294967296", err: "not allowed"},
		{client: root, requested: "nomad-1000", err: "outside Nomad's default range"},
		{client: root, allowed: []string{"nomad-0-70000"}, requested: "nomad-65534", err: "the ID of an account"},
		{client: root, allowed: []string{"nomad-0-70000"}, requested: "nomad-67000", err: "the driver reserves"},
		{client: root, allowed: []string{"no-such-user"}, requested: "no-such-user", err: "has no account on this node"},

		{client: ordinary, allowed: []string{"54321"}, uid: ordinary},
		{client: ordinary, filesOnly: true, uid: ordinary},
		{client: ordinary, allowed: []string{"nobody"}, err: `allow_users = ["54321"]`},
		{client: ordinary, allowed: []string{"54321", "nobody"}, requested: "nobody", err: "is not root"},
	} {
		got, err := chooseUser(config.Plugin{AllowUsers: c.allowed}, web, c.requested, c.client, !c.filesOnly)
		wantError(t, c, err, c.err)
		if got.UID != c.uid || got.Dynamic != c.dynamic {
			t.Errorf("%+v: got %+v", c, got)
		}
	}
}

func TestRuleGrantsAUserToItsJobsAlone(t *testing.T) {
	const rule = `allow { namespace = "prod" job = "web" users = ["root"] }`
	_, err := chooseUser(pluginConfig(t, ``), web, "root", 0, true)
	wantError(t, "no rule", err, rule)
	p := pluginConfig(t, rule)
	for job, want := range map[string]string{"web": "", "web/periodic-1": "", "other": `job = "other"`} {
		_, err := chooseUser(p, nomad.Task{Namespace: "prod", JobID: job}, "root", 0, true)
		wantError(t, job, err, want)
	}
	if _, err := chooseUser(p, nomad.Task{Namespace: "prod", JobID: "*"}, "root", 0, true); err == nil || strings.Contains(err.Error(), "allow {") {
		t.Errorf("got %v, want a refusal without a rule that every job would match", err)
	}
}
