package cli

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/state"
)

func (f *flags) stateDir() *string {
	return f.String("state-dir", config.DefaultStateDir(), "The `directory` that the plugin block names as state_dir")
}

// readRecords returns what stateDir says of each task. complete is false, and
// a warning has said why, if some record could not be read.
func readRecords(c *console, stateDir string) (tasks []state.Summary, complete bool, err error) {
	_, err = os.ReadDir(stateDir)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, false, fmt.Errorf("%s does not exist, so no plugin has used it: "+
			"run this on a Nomad client, as root or as the client's user, and pass -state-dir if the plugin block sets state_dir", stateDir)
	case errors.Is(err, fs.ErrPermission):
		return nil, false, fmt.Errorf("%s is private: run this as root or as the Nomad client's user", stateDir)
	case err != nil:
		return nil, false, fmt.Errorf("read -state-dir: %w", err)
	}
	tasks, err = state.List(stateDir)
	if err != nil {
		for problem := range strings.SplitSeq(err.Error(), "\n") {
			c.warnf("%s", problem)
		}
	}
	return tasks, err == nil, nil
}

// shortID abbreviates an allocation's ID as Nomad does.
func shortID(allocID string) string { return allocID[:min(len(allocID), 8)] }
