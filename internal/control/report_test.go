package control

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/version"
)

type reporting struct {
	Renewer

	report Report
}

func (r reporting) Report() Report { return r.report }

func TestReportOfAFullNodeArrivesWhole(t *testing.T) {
	want := Report{Health: Health{Reason: "state_dir is full"}, Settings: config.Plugin{}.Summary()}
	names := slices.Repeat([]string{strings.Repeat("n", 253)}, 100)
	for i := range 500 {
		want.Tasks = append(want.Tasks, state.Status{AllocID: fmt.Sprint(i), DNSNames: names, LastError: strings.Repeat("e", 2000)})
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
