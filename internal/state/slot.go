package state

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"
)

const (
	tasksDir   = "tasks"
	recordFile = "record.json"
	statusFile = "status.json"
	allocLink  = "alloc-dir"
	runPrefix  = "run-"
)

// Slot is the place in state_dir of one task of one allocation. Calls that
// write to the same slot must not overlap.
type Slot struct{ dir string }

// SlotFor returns a task's slot, which need not exist yet. The name is a hash,
// so that nothing in a job's text reaches a path.
func SlotFor(stateDir, allocID, task string) Slot {
	return Slot{filepath.Join(stateDir, tasksDir, shortHash(allocID+"/"+task, 16))}
}

func shortHash(text string, size int) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:size])
}

// Slots returns every slot in stateDir.
func Slots(stateDir string) ([]Slot, error) {
	entries, err := os.ReadDir(filepath.Join(stateDir, tasksDir))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("list records: %w", err)
	}
	slots := make([]Slot, len(entries))
	for i, entry := range entries {
		slots[i] = Slot{filepath.Join(stateDir, tasksDir, entry.Name())}
	}
	return slots, nil
}

// List returns the summary of every record, whether or not the plugin is
// running. Records that cannot be read are left out and named in the error.
func List(stateDir string) ([]Summary, error) {
	slots, err := Slots(stateDir)
	problems := []error{err}
	var summaries []Summary
	for _, slot := range slots {
		switch summary, err := slot.Summary(); {
		case err == nil:
			summaries = append(summaries, summary)
		case !errors.Is(err, fs.ErrNotExist):
			problems = append(problems, err)
		}
	}
	return summaries, errors.Join(problems...)
}

func (s Slot) file() string { return filepath.Join(s.dir, recordFile) }

func (s Slot) stateDir() string { return filepath.Dir(filepath.Dir(s.dir)) }

func (s Slot) checkOwner() error {
	return checkDir(s.stateDir(), os.Geteuid(), func(mode fs.FileMode) bool { return mode&0o022 == 0 })
}

// Load reads the record. If there is none, the error wraps fs.ErrNotExist. It
// refuses one that another user could have written.
func (s Slot) Load() (*Contents, error) {
	if err := s.checkOwner(); err != nil {
		return nil, err
	}
	data, err := os.ReadFile(s.file())
	if err != nil {
		return nil, err
	}
	contents, err := decode(data)
	if err != nil {
		return nil, fmt.Errorf("read record %s: %w", s.file(), err)
	}
	contents.Summary = s.latest(contents.Summary)
	return contents, nil
}

// latest returns what SaveStatus has written since the record was saved, if anything.
func (s Slot) latest(saved Summary) Summary {
	var newer Summary
	data, err := os.ReadFile(filepath.Join(s.dir, statusFile))
	if err == nil && json.Unmarshal(data, &newer) == nil && newer.checkVersion() == nil && newer.Revision == saved.Revision {
		return newer
	}
	return saved
}

// Summary is Load without the secrets.
func (s Slot) Summary() (Summary, error) {
	var summary Summary
	data, err := os.ReadFile(s.file())
	if err != nil {
		return summary, err
	}
	if err = json.Unmarshal(data, &summary); err == nil {
		err = summary.checkVersion()
	}
	if err != nil {
		return Summary{}, fmt.Errorf("read record %s: %w", s.file(), err)
	}
	return s.latest(summary), nil
}

// Save replaces the record. On failure, or a crash, the old one stays whole.
func (s Slot) Save(contents *Contents) error {
	data, err := encode(contents)
	if err != nil {
		return err
	}
	return s.replace(recordFile, data, contents.AllocDir)
}

// SaveStatus saves a change of status without rewriting the file that holds the key.
func (s Slot) SaveStatus(summary Summary) error {
	summary.Version = formatVersion
	data, err := json.Marshal(summary)
	if err != nil {
		return err
	}
	return s.replace(statusFile, data, summary.AllocDir)
}

func (s Slot) replace(name string, data []byte, allocDir string) (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("save the task's record in state_dir: %w", err)
		}
	}()
	// state_dir is checked each time: if it was removed, another user may have
	// made one in its place.
	if err := MakeDir(s.stateDir()); err != nil {
		return err
	}
	if err := os.MkdirAll(s.dir, privateDir); err != nil {
		return err
	}
	if err := s.linkTo(allocDir); err != nil {
		return err
	}
	next := filepath.Join(s.dir, name+".next")
	if err := os.WriteFile(next, data, 0o600); err != nil {
		_ = os.Remove(next) // it may hold part of a key, and takes space
		return err
	}
	return os.Rename(next, filepath.Join(s.dir, name))
}

// linkTo stores the allocation's directory apart from the record, so that a
// damaged record still goes with its allocation. A link is made in one step, and
// a power failure cannot leave it empty as it can a file.
func (s Slot) linkTo(allocDir string) error {
	link := filepath.Join(s.dir, allocLink)
	if target, _ := os.Readlink(link); target == allocDir {
		return nil
	}
	if err := os.RemoveAll(link); err != nil || allocDir == "" {
		return err
	}
	if err := os.Symlink(allocDir, link); !errors.Is(err, fs.ErrExist) { // SaveProxy may have come first
		return err
	}
	return nil
}

// AllocDir returns the directory whose removal ends the slot. It adds the link
// to a slot of the first release, so it counts as a write.
func (s Slot) AllocDir() (string, error) {
	if target, err := os.Readlink(filepath.Join(s.dir, allocLink)); err == nil {
		return target, nil
	}
	summary, err := s.Summary()
	if err != nil {
		return "", err
	}
	_ = s.linkTo(summary.AllocDir) // tried again at the next call
	return summary.AllocDir, nil
}

// ChangedAt returns when the record's file was last written, or the zero time if
// there is none.
func (s Slot) ChangedAt() time.Time {
	info, err := os.Lstat(s.file())
	if err != nil {
		return time.Time{}
	}
	return info.ModTime()
}

// Remove removes the slot with all that is in it.
func (s Slot) Remove() error { return os.RemoveAll(s.dir) }

// RunDir returns the shim's directory for one start of the task.
func (s Slot) RunDir(taskID string) string {
	return filepath.Join(s.dir, runPrefix+shortHash(taskID, 4))
}

// RunDirs returns the shims' directories that exist.
func (s Slot) RunDirs() ([]string, error) {
	entries, err := os.ReadDir(s.dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var dirs []string
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), runPrefix) {
			dirs = append(dirs, filepath.Join(s.dir, entry.Name()))
		}
	}
	return dirs, nil
}
