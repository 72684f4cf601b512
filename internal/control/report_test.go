package control

import (
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/record"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/testkit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/version"
)

type reporting struct {
	Renewer

	report Report
}

func (r reporting) Report() Report { return r.report }

func TestReportOfAFullNodeArrivesWhole(t *testing.T) {
	want := Report{Health: Health{Reason: "state_dir is full"}, Settings: SettingsOf(config.Plugin{})}
	names := slices.Repeat([]string{strings.Repeat("n", 253)}, 100)
	for i := range 500 {
		want.Tasks = append(want.Tasks, record.Status{AllocID: fmt.Sprint(i), DNSNames: names, LastError: strings.Repeat("e", 2000)})
	}
	dir := t.TempDir()
	serve(t, dir, reporting{report: want})
	got, err := Inspect(t.Context(), dir)
	testkit.Must(t, err)
	if got.Build != version.String() || !reflect.DeepEqual(got.Report, &want) {
		t.Errorf("the report from build %q is not the one that was sent", got.Build)
	}
}

func TestPluginThatGivesNoReportStillGivesItsVersion(t *testing.T) {
	dir := t.TempDir()
	serve(t, dir, answering("ok"))
	if got, err := Inspect(t.Context(), dir); err != nil || got != (Plugin{Build: version.String()}) {
		t.Errorf("Inspect = %+v, %v; want only a version", got, err)
	}
}

func TestSettingsCoverEveryKeyOfTheBlock(t *testing.T) {
	settings := SettingsOf(config.Plugin{Consul: config.Consul{ServerTLS: &config.TLS{}}})
	for _, key := range config.PluginSchema().Flatten() {
		_, hasValue := settings.Values[key.Name]
		_, hasDigest := settings.Digests[key.Name]
		if !hasValue && !hasDigest && key.Kind != config.Block && !strings.HasPrefix(key.Name, "allow.") {
			t.Errorf("a change of %s would go unnoticed", key.Name)
		}
	}
}

// changeEachField changes one field of v at a time, at any depth, and calls
// changed while it differs.
func changeEachField(v reflect.Value, path string, changed func(path string)) {
	before := reflect.New(v.Type()).Elem()
	before.Set(v)
	defer v.Set(before)
	switch {
	case v.Kind() == reflect.String:
		v.SetString("other")
	case v.Kind() == reflect.Bool:
		v.SetBool(!v.Bool())
	case v.CanInt():
		v.SetInt(v.Int() + 1)
	case v.Kind() == reflect.Struct:
		for field, value := range v.Fields() {
			if field.IsExported() {
				changeEachField(value, path+"."+field.Name, changed)
			}
		}
		return
	case v.Kind() == reflect.Pointer:
		changeEachField(v.Elem(), path, changed)
		v.SetZero()
	case v.Kind() == reflect.Slice:
		for i := range v.Len() {
			changeEachField(v.Index(i), path, changed)
		}
		v.Set(reflect.Append(v, reflect.Zero(v.Type().Elem())))
	}
	changed(path)
}

func TestEachChangedSettingIsOneDifference(t *testing.T) {
	p := config.Plugin{Rules: []config.Rule{{}}, UnveilPaths: []config.Unveil{{}}, Consul: config.Consul{ServerTLS: &config.TLS{}}}
	inForce := SettingsOf(p)
	changeEachField(reflect.ValueOf(&p).Elem(), "Plugin", func(path string) {
		if got := inForce.Differences(p); len(got) != 1 {
			t.Errorf("a change of %s gives the differences %q", path, got)
		}
	})
	if got := inForce.Differences(p); got != nil {
		t.Errorf("the same block gives the differences %q", got)
	}
}

func TestDifferencesNameKeysAndShowNoToken(t *testing.T) {
	running := config.Plugin{AllowUsers: []string{"a", "b"}}
	running.Consul.Token, running.Nomad.Token = "s3cret-1", "s3cret-2"
	configured := config.Plugin{AllowUsers: []string{"b", "a"}, RequireRule: true, AllowLowPorts: true}
	configured.Consul.Token = "s3cret-3"

	inForce := SettingsOf(running)
	delete(inForce.Values, "allow_low_ports") // as if the plugin were older than this key
	want := []Difference{{"consul.token", "set", "set"}, {"nomad.token", "set", "not set"}, {"require_rule", "false", "true"}}
	if got := inForce.Differences(configured); !slices.Equal(got, want) {
		t.Errorf("the differences are %q, want %q", got, want)
	}
	if sent, err := json.Marshal(inForce); err != nil || strings.Contains(string(sent), "s3cret") {
		t.Errorf("the settings are sent as %s, %v", sent, err)
	}
}
