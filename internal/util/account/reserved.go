package account

import (
	"crypto/sha256"
	"encoding/binary"
)

// The driver's own IDs. They lie outside the ranges that distributions, systemd,
// SSSD, subordinate IDs and Nomad use by default, and nothing runs as one of them.
const (
	// VolumeOwner is the user and the group that a volume's files have on the host.
	VolumeOwner uint32 = 67000

	firstSharedGroup uint32 = 2_100_000_000
	firstStandIn     uint32 = 2_140_000_000
	endOfStandIns    uint32 = 2_147_000_000
)

// SharedGroup returns the group that an allocation's dynamic users have in common.
// It follows from the allocation's ID, which no job can choose.
func SharedGroup(allocID string) uint32 { return pick(allocID, firstSharedGroup, firstStandIn) }

// IsSharedGroup reports whether gid is the SharedGroup of some allocation.
func IsSharedGroup(gid uint32) bool { return firstSharedGroup <= gid && gid < firstStandIn }

// StandIn returns a user that can hold a task's files until the task has its own.
func StandIn(allocID, task string) uint32 { return pick(allocID+"/"+task, firstStandIn, endOfStandIns) }

// IsReserved reports whether id is one of the driver's own.
func IsReserved(id uint32) bool {
	return id == VolumeOwner || firstSharedGroup <= id && id < endOfStandIns
}

func pick(name string, first, end uint32) uint32 {
	digest := sha256.Sum256([]byte(name))
	return first + binary.BigEndian.Uint32(digest[:])%(end-first)
}
