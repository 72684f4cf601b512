package handover

import (
	"fmt"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// A start says that a task has had its directories, as whom, and in which boot. Starts
// lie in the allocation's root, where no task can write and which a sticky disk does not
// move. Each is a symbolic link, which appears whole or not at all, named after the task.
const (
	startsDir   = ".leaf-users"
	startFormat = "v1:%d:%s"
)

type start struct {
	uid    uint32
	bootID string
}

// readStarts returns the starts by task. One that we cannot read still counts as a start.
func readStarts(allocDir string) (map[string]start, error) {
	dir, err := taskfs.OpenDir(allocDir, startsDir)
	if err != nil {
		return nil, taskfs.IgnoreMissing(err)
	}
	defer dir.Close()
	names, err := dir.Names()
	starts := map[string]start{}
	for _, name := range names {
		text, err := dir.Readlink(name)
		if taskfs.IgnoreMissing(err) != nil {
			return nil, err
		}
		var s start
		if _, err := fmt.Sscanf(text, startFormat, &s.uid, &s.bootID); err != nil {
			s = start{}
		}
		starts[name] = s
	}
	return starts, err
}

func writeStart(t Task) error {
	root, err := taskfs.OpenDir(t.AllocDir)
	if err != nil {
		return err
	}
	defer root.Close()
	dir, err := root.OpenOrMake(startsDir, 0o700)
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Link(t.Name, fmt.Sprintf(startFormat, t.UID, t.BootID))
}
