package handover

import (
	"errors"
	"io/fs"
	"strconv"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// A marker says that a user may own some of a task's files. Nomad tells a driver
// nothing of the last allocation, so markers lie in local/, and move with the disk.
// Each is an empty file that belongs to the user and is named "v1-UID". Only root can
// make one, as long as their directory is root's alone.
const (
	markersDir    = ".leaf-owners"
	markerVersion = "v1-"
)

func markerName(uid uint32) string { return markerVersion + strconv.Itoa(int(uid)) }

// openMarkers fails with taskfs.ErrWrongType if the directory cannot be trusted.
func openMarkers(allocDir, task string) (*taskfs.Dir, error) {
	dir, err := taskfs.OpenDir(allocDir, task, "local", markersDir)
	if err == nil && (dir.Info().Owner.UID != 0 || dir.Info().Perm&0o022 != 0) {
		dir.Close()
		return nil, taskfs.ErrWrongType
	}
	return dir, err
}

func markedOwners(allocDir, task string) (owners []uint32, err error) {
	dir, err := openMarkers(allocDir, task)
	if err != nil {
		return nil, ignoreMissing(err)
	}
	defer dir.Close()
	names, err := dir.Names()
	for _, name := range names {
		info, err := dir.Stat(name)
		if err != nil {
			return nil, err
		}
		if uid := uint32(info.Owner.UID); uid != 0 && name == markerName(uid) {
			owners = append(owners, uid)
		}
	}
	return owners, err
}

func mark(allocDir, task string, uid uint32) error {
	dir, err := openMarkers(allocDir, task)
	if err != nil && ignoreMissing(err) == nil {
		dir, err = makeMarkers(allocDir, task)
	}
	if err != nil {
		return ignoreMissing(err)
	}
	defer dir.Close()
	name := markerName(uid)
	if info, err := dir.Stat(name); err == nil && info.Owner.UID == int(uid) {
		return nil
	}
	// One that a crash left unfinished is still root's.
	if err := dir.Discard(name, 0); err != nil {
		return err
	}
	return dir.Create(name, nil, taskfs.Owner{UID: int(uid), GID: int(uid)}, 0o444)
}

// makeMarkers leaves the directory readable, so that a task can still copy all of local/.
func makeMarkers(allocDir, task string) (*taskfs.Dir, error) {
	local, err := taskfs.OpenDir(allocDir, task, "local")
	if err != nil {
		return nil, err
	}
	defer local.Close()
	// Whatever a task has put in its place is set aside, not emptied.
	const nobodys = -1
	if err := local.Discard(markersDir, nobodys); err != nil {
		return nil, err
	}
	return local.MakeDir(markersDir, taskfs.Owner{}, 0o755)
}

// restoreMarker is for a task that may be running, and can race us for the name.
func restoreMarker(t Task) error {
	if err := mark(t.AllocDir, t.Name, t.UID); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

func unmark(allocDir, task string, owners []uint32) error {
	dir, err := openMarkers(allocDir, task)
	if err != nil {
		return ignoreMissing(err)
	}
	defer dir.Close()
	for _, uid := range owners {
		err = errors.Join(err, dir.Discard(markerName(uid), 0))
	}
	return err
}
