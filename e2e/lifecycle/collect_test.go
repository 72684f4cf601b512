package lifecycle_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// Nomad's own disk statistics keep a mount busy only for an instant, so the test holds it open.
func TestCoreMountThatIsBusyWhenNomadCollectsItIsNotLeft(t *testing.T) {
	testkit.NeedRoot(t, "to mount")
	t.Parallel()
	c := shared.Get(t)
	for _, variable := range []string{"NOMAD_TASK_DIR", "NOMAD_ALLOC_DIR", "NOMAD_SECRETS_DIR"} {
		t.Run(variable, func(t *testing.T) {
			t.Parallel()
			r := newJob("leaf", fmt.Sprintf("echo $%s; echo ready", variable)).submit(t, c)
			r.WaitLog(t, "ready", 1)
			r.WaitDead(t)
			path := strings.Fields(r.Stdout())[0]
			busy, err := os.Open(path)
			testkit.Must(t, err)
			defer busy.Close()

			r.Collect(t)
			cluster.Eventually(t, "all of the allocation to go", func() error {
				mounts, err := os.ReadFile("/proc/self/mountinfo")
				testkit.Must(t, err)
				for mount := range strings.Lines(string(mounts)) {
					if strings.Contains(mount, r.AllocID) {
						return fmt.Errorf("a mount is left: %s", mount)
					}
				}
				for _, dir := range []string{r.AllocDir, filepath.Dir(path)} {
					if _, err := os.Stat(dir); err == nil {
						return fmt.Errorf("%s is left", dir)
					}
				}
				slots, err := state.Slots(c.Client.StateDir)
				if slices.Contains(slots, state.SlotFor(c.Client.StateDir, r.AllocID, r.Name)) {
					return fmt.Errorf("the record of %s is left", r.AllocID)
				}
				return err
			})
		})
	}
}
