package cli

import (
	"testing"

	"github.com/rogpeppe/go-internal/testscript"
)

func TestDoctorScripts(t *testing.T) { runScripts(t, "doctor", testscript.Params{}) }
