package sibling

import (
	"fmt"
	"strings"
	"sync"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// A claim says which supplier a sibling has. Claims live in the allocation's
// root, which only root can write to, so they last through any restart and go
// with the allocation. Each is a symbolic link, which appears whole or not at
// all, named after the sibling and reading "v1:SUPPLIER".
const (
	claimsDir    = ".leaf-suppliers"
	claimVersion = "v1:"
)

// claimsMu is enough, with no lock on disk, since one plugin runs all of a node's tasks.
var claimsMu sync.Mutex

// claim reports whether the sibling had no supplier until now.
func claim(allocDir, sibling, supplier string) (isNew bool, err error) {
	claimsMu.Lock()
	defer claimsMu.Unlock()

	holder, err := supplierOf(allocDir, sibling)
	switch {
	case err == nil && holder == supplier:
		return false, nil
	case err == nil:
		return false, claimedBy(holder)
	case taskfs.IgnoreMissing(err) != nil:
		return false, err
	}
	root, err := taskfs.OpenDir(allocDir)
	if err != nil {
		return false, err
	}
	defer root.Close()
	claims, err := root.OpenOrMake(claimsDir, 0o700)
	if err != nil {
		return false, err
	}
	defer claims.Close()
	return true, claims.Link(sibling, claimVersion+supplier)
}

// supplierOf fails with fs.ErrNotExist for a task that nobody has claimed.
func supplierOf(allocDir, sibling string) (string, error) {
	claims, err := taskfs.OpenDir(allocDir, claimsDir)
	if err != nil {
		return "", err
	}
	defer claims.Close()
	text, err := claims.Readlink(sibling)
	if err != nil {
		return "", err
	}
	supplier, ok := strings.CutPrefix(text, claimVersion)
	if !ok {
		return "", fmt.Errorf("a newer version of the driver delivers to task %q; upgrade again, or replace the allocation", sibling)
	}
	return supplier, nil
}
