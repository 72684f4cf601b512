package driver

import (
	"strconv"
	"strings"
	"testing"

	"github.com/hashicorp/go-hclog"
)

func TestEventsWaitForNomadAndTheOldestGiveWay(t *testing.T) {
	d := New(hclog.NewNullLogger())
	for i := range eventBacklog + 1 {
		d.emit(&task{}, strconv.Itoa(i)+"\x1b[2J\n")
	}
	if got := (<-d.Events(t.Context())).Message; !strings.HasPrefix(got, "1") || strings.ContainsAny(got, "\x1b\n") {
		t.Errorf("first event %q, want the second one sent, as plain text", got)
	}
}
