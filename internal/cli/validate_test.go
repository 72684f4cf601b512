package cli

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"
)

// e2e/daytwo compares validate's findings with real starts. These are about the command.
func TestValidateScripts(t *testing.T) {
	runScripts(t, "validate", testscript.Params{Setup: func(env *testscript.Env) error {
		nomad, err := exec.LookPath(cmp.Or(os.Getenv("NOMAD_BIN"), "nomad"))
		if err != nil {
			return fmt.Errorf("find nomad (set NOMAD_BIN, or run make test-unit, which installs it): %w", err)
		}
		env.Setenv("OWN_PATH", filepath.SplitList(env.Getenv("PATH"))[0])
		env.Setenv("PATH", env.Getenv("OWN_PATH")+":"+filepath.Dir(nomad))
		return nil
	}})
}
