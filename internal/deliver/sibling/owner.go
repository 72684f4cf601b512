package sibling

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/account"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// lookUpOwner resolves user[:group]. A name without a group gets its primary
// group. A number is taken to be a container's, of which the host's accounts
// say nothing, and so serves as its own group.
func lookUpOwner(text string) (taskfs.Owner, error) {
	uid, gid, hasGroup := strings.Cut(text, ":")
	primary := uid
	if !isNumber(uid) {
		user, err := account.UserByName(uid)
		if err != nil {
			return taskfs.Owner{}, unknownOwner(text, err)
		}
		uid, primary = fmt.Sprint(user.UID), fmt.Sprint(user.GID)
	}
	if !hasGroup {
		gid = primary
	} else if !isNumber(gid) {
		group, err := account.GroupByName(gid)
		if err != nil {
			return taskfs.Owner{}, unknownOwner(text, err)
		}
		gid = fmt.Sprint(group)
	}

	userID, userErr := strconv.ParseUint(uid, 10, 32)
	groupID, groupErr := strconv.ParseUint(gid, 10, 32)
	// chown reads the largest ID as "leave it as it is", which would be root.
	if userErr != nil || groupErr != nil || max(userID, groupID) == math.MaxUint32 {
		return taskfs.Owner{}, errfix.JobErrorf("owner %q is out of range; IDs go up to %d", text, math.MaxUint32-1)
	}
	return taskfs.Owner{UID: int(userID), GID: int(groupID)}, nil
}

func isNumber(text string) bool { return text != "" && strings.Trim(text, "0123456789") == "" }

func unknownOwner(text string, err error) error {
	if errors.Is(err, account.ErrUnavailable) {
		return fmt.Errorf("look up owner %q: %w", text, err)
	}
	return errfix.JobErrorf(`owner %q is not on this node (%w); for a container's user write numbers, as in owner = "999:999"`, text, err)
}
