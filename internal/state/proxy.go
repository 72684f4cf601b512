package state

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
)

const proxyFile = "proxy.json"

// SaveProxy stores a proxy's last snapshot, which has a version of its own and no key.
// It may overlap with writes of the record.
func (s Slot) SaveProxy(status mesh.Status, allocDir string) error {
	data, err := json.Marshal(status)
	if err != nil {
		return err
	}
	return s.replace(proxyFile, data, allocDir)
}

// HasProxy reports whether SaveProxy's file is there.
func (s Slot) HasProxy() bool {
	_, err := os.Lstat(filepath.Join(s.dir, proxyFile))
	return err == nil
}

// LoadProxy undoes SaveProxy, and refuses what another user could have written. If
// there is nothing, the error wraps fs.ErrNotExist.
func (s Slot) LoadProxy() (status mesh.Status, err error) {
	if err := s.checkOwner(); err != nil {
		return status, err
	}
	return s.Proxy()
}

// Proxy is LoadProxy for showing the snapshot, as another user than the client's may.
func (s Slot) Proxy() (status mesh.Status, err error) {
	path := filepath.Join(s.dir, proxyFile)
	data, err := os.ReadFile(path)
	if err != nil {
		return status, err
	}
	if err = json.Unmarshal(data, &status); err == nil && (status.Snapshot.Version < 1 || status.Snapshot.Version > mesh.Version) {
		err = fmt.Errorf("it has version %d, and this release reads up to version %d", status.Snapshot.Version, mesh.Version)
	}
	if err != nil {
		return mesh.Status{}, fmt.Errorf("read snapshot %s: %w", path, err)
	}
	return status, nil
}
