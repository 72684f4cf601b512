package cluster

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
)

// UserRange is the IDs from Min to Max, both included.
type UserRange struct{ Min, Max int }

var defaultUsers = UserRange{80000, 89999}

// usersHCL keeps a restarted client away from its tasks' dynamic users. Nomad forgets
// them, and a test would now and then fail because one was handed out twice.
func (a *NomadAgent) usersHCL() string {
	users := cmp.Or(a.Config.Users, defaultUsers)
	if !a.Config.ReuseUsers {
		users = users.widestGap(a.taskOwners())
	}
	if users == defaultUsers || !a.Version.AtLeast(1, 8) {
		return ""
	}
	return fmt.Sprintf("users {\ndynamic_user_min = %d\ndynamic_user_max = %d\n}", users.Min, users.Max)
}

func (a *NomadAgent) taskOwners() (owners []int) {
	dirs, _ := filepath.Glob(filepath.Join(a.DataDir, "alloc", "*", "*")) // the pattern is valid
	for _, dir := range dirs {
		if info, err := os.Lstat(dir); err == nil {
			owners = append(owners, int(info.Sys().(*syscall.Stat_t).Uid))
		}
	}
	return owners
}

// widestGap returns the longest part of r without a taken ID, or r if all are taken.
func (r UserRange) widestGap(taken []int) UserRange {
	widest, size, from := r, 0, r.Min
	for _, id := range slices.Sorted(slices.Values(append(taken, r.Max+1))) {
		if id < from || id > r.Max+1 {
			continue
		}
		if id-from > size {
			widest, size = UserRange{from, id - 1}, id-from
		}
		from = id + 1
	}
	return widest
}
