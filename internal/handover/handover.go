// Package handover gives a dynamic user the files that should be its own.
//
// Each allocation has a new such user, and Nomad does nothing about that: it writes
// templates and artifacts as root, and moves a sticky disk with its old owners.
// Tasks with a named user need none of this.
package handover

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/account"
)

// Task is a task that runs as a dynamic user, whose user and group have one number.
type Task struct {
	nomad.Task

	UID    uint32
	BootID string
}

// Result says what Run had to leave.
type Result struct {
	// TooDeep counts the directories whose content lies below taskfs.MaxWalkDepth.
	TooDeep int
}

// Run hands over a task's files before it starts. Only one call at a time may run
// for an allocation. A call that was cut short loses nothing: the next one finishes
// its work, in this allocation or in a later one.
//
// Root's files change hands only in a directory that the task has not yet had, since
// it could have renamed one of Nomad's tokens there.
func Run(ctx context.Context, t Task) (Result, error) {
	h := &handover{Task: t, ctx: ctx}
	err := h.run()
	if err != nil {
		err = fmt.Errorf("give the task's files to its user: %w", err)
	}
	return Result{TooDeep: h.chown.TooDeep}, err
}

type handover struct {
	Task

	ctx   context.Context
	chown taskfs.Chown
}

func (h *handover) run() error {
	started, err := readStarts(h.AllocDir)
	if err != nil {
		return err
	}
	last, hasRun := started[h.Name]
	if hasRun {
		err = Mark(h.Task)
	} else if err = h.avoidSiblingsFiles(started); err == nil {
		err = h.transfer(h.Name, h.UID, true)
	}
	// A reboot gives the task a new secrets/, which Nomad fills again.
	if err != nil || hasRun && last.bootID == h.BootID {
		return err
	}
	if err := h.walk(h.secretsRule, h.Name, "secrets"); err != nil {
		return err
	}
	return writeStart(h.Task)
}

// Adopt notes that a task which an earlier release started has had its directories,
// and whose its sticky disk is. It changes no owner.
func Adopt(t Task) error {
	started, err := readStarts(t.AllocDir)
	if _, known := started[t.Name]; err != nil || known {
		return taskfs.IgnoreMissing(err)
	}
	return errors.Join(Mark(t), writeStart(t))
}

// avoidSiblingsFiles acts if Nomad has given this task the number that a sibling had in
// the last allocation. The sibling's files go to a stand-in, or the two would be mixed.
func (h *handover) avoidSiblingsFiles(started map[string]start) error {
	root, err := taskfs.OpenDir(h.AllocDir)
	if err != nil {
		return err
	}
	defer root.Close()
	names, err := root.Names()
	if err != nil {
		return err
	}
	for _, sibling := range names {
		if _, hasRun := started[sibling]; hasRun || sibling == h.Name || sibling == "alloc" {
			continue
		}
		owners, err := markedOwners(h.AllocDir, sibling)
		if err == nil && slices.Contains(owners, h.UID) {
			err = h.transfer(sibling, account.StandIn(h.AllocID, sibling), false)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// transfer gives to uid what a task's earlier users left on a sticky disk:
//
//  1. The new user gets a marker, so that what it is given can be found again.
//  2. The files change hands.
//  3. The earlier users' markers go.
func (h *handover) transfer(task string, uid uint32, takeRoots bool) error {
	earlier, err := markedOwners(h.AllocDir, task)
	if err == nil {
		err = mark(h.AllocDir, task, uid)
	}
	if err != nil {
		return err
	}
	to := newOwner{uid: uid, earlier: earlier, sharedGroup: account.SharedGroup(h.AllocID)}
	if len(earlier) > 0 {
		if err := h.walk(to.ofInherited, "alloc", "data"); err != nil {
			return err
		}
	}
	err = h.walk(func(e taskfs.Entry) taskfs.Change {
		switch {
		case e.Depth == 1 && slices.Contains([]string{"alloc", "private", "secrets"}, e.Name),
			e.Depth == 2 && strings.HasPrefix(e.Name, markerPrefix):
			return taskfs.Change{Skip: true}
		case takeRoots && e.Owner.UID == 0:
			return to.ofRoots(e)
		default:
			return to.ofInherited(e)
		}
	}, task)
	if err != nil {
		return err
	}
	return unmark(h.AllocDir, task, slices.DeleteFunc(earlier, func(other uint32) bool { return other == uid }))
}

func (h *handover) secretsRule(e taskfs.Entry) taskfs.Change {
	if e.Depth == 1 && isNotTheJobs(e.Name) {
		return taskfs.Change{Skip: true}
	}
	return newOwner{uid: h.UID}.ofRoots(e)
}

// isNotTheJobs knows the names in secrets/ that are Nomad's, or the driver's.
func isNotTheJobs(name string) bool {
	return slices.Contains([]string{
		"nomad_token", "consul_token", "vault_token", "si_token", "api.sock", ".nomad-mount", "tls",
		"consul_ca_file.pem", "consul_cert_file.pem", "consul_key_file.pem",
		"envoy_bootstrap.json", ".envoy_bootstrap.cmd", ".envoy_bootstrap.env",
	}, name) || strings.HasPrefix(name, "nomad_") && strings.HasSuffix(name, ".jwt")
}

func (h *handover) walk(rule func(taskfs.Entry) taskfs.Change, names ...string) error {
	dir, err := taskfs.OpenDir(h.AllocDir, names...)
	if err != nil {
		return taskfs.IgnoreMissing(err)
	}
	defer dir.Close()
	return h.chown.Walk(h.ctx, dir, rule)
}

// newOwner decides what becomes of each entry.
type newOwner struct {
	uid         uint32
	earlier     []uint32
	sharedGroup uint32
}

// ofRoots takes the kinds of file that a template, an artifact or a payload can be.
func (n newOwner) ofRoots(e taskfs.Entry) taskfs.Change {
	if e.Owner.UID != 0 || e.Type != unix.S_IFREG && e.Type != unix.S_IFDIR && e.Type != unix.S_IFLNK {
		return taskfs.Change{}
	}
	owner := taskfs.Owner{UID: int(n.uid), GID: e.Owner.GID}
	if owner.GID == 0 {
		owner.GID = int(n.uid)
	}
	return taskfs.Change{Owner: &owner}
}

func (n newOwner) ofInherited(e taskfs.Entry) taskfs.Change {
	owner := e.Owner
	change := taskfs.Change{Owner: &owner}
	if slices.Contains(n.earlier, uint32(owner.UID)) {
		owner.UID = int(n.uid)
	}
	switch gid := uint32(owner.GID); {
	case slices.Contains(n.earlier, gid):
		owner.GID = int(n.uid)
	case account.IsSharedGroup(gid) && gid != n.sharedGroup:
		owner.GID, change.AddPerm = int(n.sharedGroup), unix.S_ISGID
		// A migration drops a directory's setgid bit, and with Nomad's umask its group's right to write.
		if e.Perm == 0o755 {
			change.AddPerm |= 0o020
		}
	}
	return change
}
