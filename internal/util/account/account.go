// Package account looks up the host's users and groups, including those that
// only the name service switch (NSS) knows, as from LDAP or SSSD.
//
// A static binary cannot load NSS modules, so whatever /etc/passwd and
// /etc/group lack is asked of getent.
package account

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os/user"
	"slices"
	"strconv"
	"strings"
)

var (
	// ErrNotFound means that the host knows no such user or group.
	ErrNotFound = errors.New("no such user or group")
	// ErrUnavailable means that the host could not say. A later try may succeed.
	ErrUnavailable = errors.New("the host's accounts cannot be read")
)

// User is a user of this host.
type User struct {
	Name, Home string
	UID, GID   uint32
	// Groups includes GID. For a user in /etc/passwd they come from /etc/group.
	Groups []uint32
	// NoAccount marks a user that the host does not know. It has no Home.
	NoAccount bool
}

// UserByName finds a user by name. A number is not a name.
func UserByName(name string) (User, error) {
	local, err := user.Lookup(name)
	if notInFiles[user.UnknownUserError](err) {
		if looksNumeric(name) {
			return User{}, ErrNotFound
		}
		return userFromNSS(name)
	}
	return userFromFiles(local, err)
}

// UserByID finds a user by number.
func UserByID(uid uint32) (User, error) {
	local, err := user.LookupId(formatID(uid))
	if notInFiles[user.UnknownUserIdError](err) {
		return userFromNSS(formatID(uid))
	}
	return userFromFiles(local, err)
}

// GroupByName returns the ID of a group.
func GroupByName(name string) (uint32, error) {
	local, err := user.LookupGroup(name)
	switch {
	case err == nil:
		return parseID(local.Gid)
	case !notInFiles[user.UnknownGroupError](err):
		return 0, unavailable(err)
	case looksNumeric(name):
		return 0, ErrNotFound
	}
	fields, err := entry("group", name, 4)
	if err != nil {
		return 0, err
	}
	return parseID(fields[2])
}

// GroupExists reports whether a group has this ID.
func GroupExists(gid uint32) (bool, error) {
	if _, err := user.LookupGroupId(formatID(gid)); err == nil {
		return true, nil
	}
	_, err := getent("group", formatID(gid))
	if errors.Is(err, ErrNotFound) {
		return false, nil
	}
	return err == nil, err
}

// Taken reports whether a user or a group has this ID.
func Taken(id uint32) (bool, error) {
	number := formatID(id)
	_, noUser := user.LookupId(number)
	_, noGroup := user.LookupGroupId(number)
	if noUser == nil || noGroup == nil {
		return true, nil
	}
	// Most starts come here, so the two questions are asked at once.
	answers := make(chan error)
	for _, database := range []string{"passwd", "group"} {
		go func() {
			_, err := getent(database, number)
			answers <- err
		}()
	}
	errs := []error{<-answers, <-answers}
	if slices.Contains(errs, nil) {
		return true, nil
	}
	for _, err := range errs {
		if !errors.Is(err, ErrNotFound) {
			return false, err
		}
	}
	return false, nil
}

// notInFiles reports whether os/user found no such entry, or no file at all.
func notInFiles[Unknown error](err error) bool {
	_, unknown := errors.AsType[Unknown](err)
	return unknown || errors.Is(err, fs.ErrNotExist)
}

func userFromFiles(local *user.User, err error) (User, error) {
	if err != nil {
		return User{}, unavailable(err)
	}
	groups, err := local.GroupIds()
	if err != nil {
		return User{}, unavailable(err)
	}
	return newUser(local, groups)
}

func userFromNSS(key string) (User, error) {
	fields, err := entry("passwd", key, 7)
	if err != nil {
		return User{}, err
	}
	found := &user.User{Username: fields[0], Uid: fields[2], Gid: fields[3], HomeDir: fields[5]}
	line, err := getent("initgroups", found.Username)
	if err != nil && !errors.Is(err, ErrNotFound) {
		return User{}, err
	}
	// The line is the name, which may hold spaces, and then the groups.
	return newUser(found, strings.Fields(strings.TrimPrefix(line, found.Username)))
}

func newUser(from *user.User, groups []string) (User, error) {
	uid, uidErr := parseID(from.Uid)
	gid, gidErr := parseID(from.Gid)
	if uidErr != nil || gidErr != nil {
		return User{}, fmt.Errorf("its account has the unusable IDs %s:%s", from.Uid, from.Gid)
	}
	found := User{Name: from.Username, Home: from.HomeDir, UID: uid, GID: gid, Groups: []uint32{gid}}
	for _, group := range groups {
		if id, err := parseID(group); err == nil && !slices.Contains(found.Groups, id) {
			found.Groups = append(found.Groups, id)
		}
	}
	return found, nil
}

// parseID refuses -1, which to the kernel means "leave the ID as it is".
func parseID(text string) (uint32, error) {
	id, err := strconv.ParseUint(text, 10, 32)
	if err != nil || id == math.MaxUint32 {
		return 0, fmt.Errorf("%q is not a usable ID", text)
	}
	return uint32(id), nil
}

func formatID(id uint32) string { return strconv.FormatUint(uint64(id), 10) }

// looksNumeric reports whether getent might take name for an ID, as it does "+0".
func looksNumeric(name string) bool { return strings.Trim(name, "0123456789+- \t\n\v\f\r") == "" }

func unavailable(cause error) error { return fmt.Errorf("%w: %w", ErrUnavailable, cause) }
