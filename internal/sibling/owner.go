package sibling

import (
	"fmt"
	"math"
	"os/user"
	"strconv"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// lookUpOwner resolves user[:group]. A name without a group gets its primary
// group. A number is taken to be a container's, of which the host's accounts
// say nothing, and so serves as its own group.
func lookUpOwner(text string) (taskfs.Owner, error) {
	uid, gid, hasGroup := strings.Cut(text, ":")
	primary := uid
	if !isNumber(uid) {
		account, err := user.Lookup(uid)
		if err != nil {
			return taskfs.Owner{}, unknownOwner(text, err)
		}
		uid, primary = account.Uid, account.Gid
	}
	if !hasGroup {
		gid = primary
	} else if !isNumber(gid) {
		group, err := user.LookupGroup(gid)
		if err != nil {
			return taskfs.Owner{}, unknownOwner(text, err)
		}
		gid = group.Gid
	}

	userID, userErr := strconv.ParseUint(uid, 10, 32)
	groupID, groupErr := strconv.ParseUint(gid, 10, 32)
	// chown reads the largest ID as "leave it as it is", which would be root.
	if userErr != nil || groupErr != nil || max(userID, groupID) == math.MaxUint32 {
		return taskfs.Owner{}, fmt.Errorf("owner %q is out of range; IDs go up to %d", text, math.MaxUint32-1)
	}
	return taskfs.Owner{UID: int(userID), GID: int(groupID)}, nil
}

func isNumber(text string) bool { return text != "" && strings.Trim(text, "0123456789") == "" }

func unknownOwner(text string, err error) error {
	return fmt.Errorf(`owner %q is not on this node (%w); for a container's user write numbers, as in owner = "999:999"`, text, err)
}
