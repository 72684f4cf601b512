package taskfs

import (
	"io/fs"
	"os"
	"path/filepath"
)

// MakeSocket has bind make a Unix socket at a path, and then gives that its name, in
// place of any file that has it. The socket gets its owner and mode in a directory
// that no task can enter, and made describes it as it was there.
func (d *Dir) MakeSocket(name string, owner Owner, perm fs.FileMode, bind func(path string) error) (made Info, err error) {
	const socket = "socket"
	scratch := ScratchName()
	private, err := d.MakeDir(scratch, Self(), 0o700)
	if err != nil {
		return made, err
	}
	defer private.Close()
	defer d.Discard(scratch, Self().UID) //nolint:errcheck // at worst an empty directory stays
	path := filepath.Join(private.held.ProcPath(), socket)
	if err := bind(path); err != nil {
		return made, err
	}
	if err := os.Chmod(path, perm); err != nil {
		return made, err
	}
	if err := os.Lchown(path, owner.UID, owner.GID); err != nil {
		return made, err
	}
	if made, err = private.Stat(socket); err != nil {
		return made, err
	}
	return made, private.MoveSocket(socket, d, name)
}
