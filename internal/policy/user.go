package policy

import (
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/account"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

const (
	dynamicPrefix = "nomad-"
	// defaultDynamicUsers is Nomad's default range, in the form that allow_users
	// takes for a client that has changed it.
	defaultDynamicUsers = "nomad-80000-89999"

	fallbackUser = "nobody"
	nobodyID     = 65534
)

// User is who a task runs as, and who owns its files.
type User struct {
	account.User

	// Dynamic marks one of Nomad's dynamic users. A job can spell such a name
	// itself, so the caller must keep two live tasks from sharing one.
	Dynamic bool
}

// RunAs returns the user for a task with a command or a proxy. requested is the user that
// Nomad sent: the job's, a dynamic one, or none.
func RunAs(p config.Plugin, job nomad.Task, requested string) (User, error) {
	return chooseUser(p, job, requested, uint32(os.Geteuid()), true)
}

// FileOwner is RunAs for a task with neither. It runs nothing, so a client
// that is not root need not be listed in allow_users.
func FileOwner(p config.Plugin, job nomad.Task, requested string) (User, error) {
	return chooseUser(p, job, requested, uint32(os.Geteuid()), false)
}

// AllowedUsers lists the users that a job may name.
func AllowedUsers(p config.Plugin, job nomad.Task) []string {
	users := slices.Clone(p.AllowUsers)
	for _, rule := range rulesFor(p.Rules, job).rules {
		users = append(users, rule.Users...)
	}
	return users
}

func chooseUser(p config.Plugin, job nomad.Task, requested string, clientUID uint32, runs bool) (User, error) {
	allowed := AllowedUsers(p, job)
	if clientUID != 0 {
		return clientUser(allowed, requested, clientUID, runs)
	}
	if requested == "" {
		if nobody, err := lookUp(fallbackUser); err == nil {
			return nobody, nil
		}
		return User{User: account.User{Name: fallbackUser, UID: nobodyID, GID: nobodyID, NoAccount: true}}, nil
	}
	if err := CheckUser(p, job, requested); err != nil {
		return User{}, err
	}
	if id, looksDynamic := dynamicID(requested); looksDynamic && isInDynamicRange(allowed, id) {
		return dynamicUser(requested, id)
	}
	return lookUp(requested)
}

// CheckUser refuses a user that a job may not name. It looks up no account.
func CheckUser(p config.Plugin, job nomad.Task, requested string) error {
	allowed := AllowedUsers(p, job)
	id, looksDynamic := dynamicID(requested)
	switch {
	case looksDynamic && isInDynamicRange(allowed, id), slices.Contains(allowed, requested):
		return nil
	case looksDynamic:
		return errfix.With(fmt.Errorf("user %q is outside Nomad's default range of dynamic users", requested),
			`if the client sets its own, add that range to allow_users in the plugin's config, as in "nomad-70000-79999"`)
	}
	fix := fmt.Sprintf("remove user from the task, or set allow_users = [%s] in the plugin's config",
		printable.Quoted(append(slices.Clone(p.AllowUsers), requested)))
	if rule, ok := ruleFor(job, fmt.Sprintf("users = [%.64q]", requested)); ok {
		fix += ", or for this job alone add there: " + rule
	}
	return errfix.With(fmt.Errorf("user %.64q is not allowed on this node", requested), fix)
}

// clientUser handles a client that is not root, and so cannot switch user.
func clientUser(allowed []string, requested string, uid uint32, runs bool) (User, error) {
	number := strconv.FormatUint(uint64(uid), 10)
	self, err := lookUp(number)
	if err != nil {
		return User{}, err
	}
	self.GID, self.Groups = uint32(os.Getegid()), nil
	isSelf := func(name string) bool { return name == self.Name || name == number }

	if requested != "" && !isSelf(requested) {
		return User{}, errfix.With(fmt.Errorf("user %.64q: this Nomad client is not root and can run tasks only as %q", requested, self.Name),
			"remove user from the task")
	}
	if runs && !slices.ContainsFunc(allowed, isSelf) {
		return User{}, errfix.With(
			errors.New("this Nomad client is not root, so the task would run as the client's own user and could read its data"),
			fmt.Sprintf("to accept that, set allow_users = [%q] in the plugin's config", self.Name))
	}
	return self, nil
}

func dynamicID(name string) (uint32, bool) {
	digits, ok := strings.CutPrefix(name, dynamicPrefix)
	id, isID := parseID(digits)
	return id, ok && isID && id != 0
}

// inRange reports whether entry has the form nomad-MIN-MAX and includes id.
func inRange(entry string, id uint32) bool {
	bounds, ok := strings.CutPrefix(entry, dynamicPrefix)
	low, high, _ := strings.Cut(bounds, "-")
	lowest, hasLow := parseID(low)
	highest, hasHigh := parseID(high)
	return ok && hasLow && hasHigh && lowest <= id && id <= highest
}

// parseID takes one spelling of each number, and not -1, which to the kernel
// means "leave the ID as it is".
func parseID(text string) (uint32, bool) {
	id, err := strconv.ParseUint(text, 10, 32)
	return uint32(id), err == nil && id < math.MaxUint32 && strconv.FormatUint(id, 10) == text
}

// dynamicUser refuses a number that belongs to an account or a group, since a
// job could otherwise choose it by name.
func dynamicUser(name string, id uint32) (User, error) {
	const fix = "move the client's users { dynamic_user_min, dynamic_user_max } to an unused range"
	taken, err := account.Taken(id)
	switch {
	case err != nil:
		return User{}, fmt.Errorf("check dynamic user %q: %w", name, err)
	case taken:
		return User{}, errfix.With(fmt.Errorf("dynamic user %q has the ID of an account or a group on this node", name), fix)
	case account.IsReserved(id):
		return User{}, errfix.With(fmt.Errorf("dynamic user %q has an ID that the driver reserves", name), fix)
	}
	return User{User: account.User{Name: name, UID: id, GID: id, NoAccount: true}, Dynamic: true}, nil
}

// lookUp finds a user by name or number. A number needs no account, and then
// serves as its own group.
func lookUp(name string) (User, error) {
	var found account.User
	var err error
	if id, numeric := parseID(name); numeric {
		if found, err = account.UserByID(id); errors.Is(err, account.ErrNotFound) {
			return User{User: account.User{Name: name, UID: id, GID: id, NoAccount: true}}, nil
		}
	} else {
		found, err = account.UserByName(name)
	}
	switch {
	case errors.Is(err, account.ErrNotFound):
		return User{}, errfix.With(fmt.Errorf("user %q has no account on this node", name),
			"create it, or use a name that getent passwd finds")
	case err != nil:
		return User{}, fmt.Errorf("look up user %q: %w", name, err)
	}
	return User{User: found}, nil
}
