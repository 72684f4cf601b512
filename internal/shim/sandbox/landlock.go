package sandbox

import (
	"errors"
	"fmt"

	ll "github.com/landlock-lsm/go-landlock/landlock/syscall"
	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// access is a set of Landlock's rights. We use go-landlock's system calls and
// not its Restrict, which binds every thread and opens rules by path.
type access uint64

const (
	accessList    access = ll.AccessFSReadDir
	accessRead    access = ll.AccessFSReadFile | accessList
	accessWrite   access = ll.AccessFSWriteFile | ll.AccessFSTruncate | ll.AccessFSIoctlDev
	accessExecute access = ll.AccessFSExecute | ll.AccessFSReadFile
	accessDevice         = accessRead | accessWrite
	// accessLinks is what it takes to put a link, or a directory that holds one,
	// in the place of something else.
	accessLinks  access = ll.AccessFSMakeSym | ll.AccessFSRemoveDir | ll.AccessFSRefer
	accessCreate        = accessLinks | ll.AccessFSRemoveFile | ll.AccessFSMakeDir | ll.AccessFSMakeReg |
		ll.AccessFSMakeSock | ll.AccessFSMakeFifo
	accessAll = accessRead | accessWrite | accessExecute | accessCreate

	// accessToFiles is all that a rule on anything but a directory may hold.
	accessToFiles = accessExecute | accessWrite
)

// rule grants access to a path and all that is beneath it.
type rule struct {
	taskfs.PathFD
	access access
}

func accessFor(u Unveil) access {
	var a access
	if u.Read {
		a |= accessRead
	}
	if u.Write {
		a |= accessWrite
	}
	if u.Execute {
		a |= accessExecute
	}
	if u.Create {
		a |= accessCreate
	}
	return a
}

// LandlockABI returns the kernel's Landlock version, or 0 if it has none.
func LandlockABI() int {
	abi, err := ll.LandlockGetABIVersion()
	if err != nil {
		return 0
	}
	return abi
}

// rulesetFor closes all that we restrict and a kernel of this ABI knows of. The
// network and Unix sockets stay open: their owners decide who may connect.
func rulesetFor(abi int) ll.RulesetAttr {
	attr := ll.RulesetAttr{HandledAccessFS: uint64(accessAll) | ll.AccessFSMakeChar | ll.AccessFSMakeBlock}
	if abi < 2 {
		attr.HandledAccessFS &^= ll.AccessFSRefer
	}
	if abi < 3 {
		attr.HandledAccessFS &^= ll.AccessFSTruncate
	}
	if abi < 5 {
		attr.HandledAccessFS &^= ll.AccessFSIoctlDev
	}
	if abi >= 6 {
		attr.Scoped = ll.ScopeSignal
	}
	return attr
}

// restrict binds the calling thread alone.
func restrict(rules []rule) error {
	attr := rulesetFor(LandlockABI())
	ruleset, err := ll.LandlockCreateRuleset(&attr, 0)
	if err != nil {
		return fmt.Errorf("create ruleset: %w", err)
	}
	defer unix.Close(ruleset)
	for _, r := range rules {
		if !r.IsDir() {
			r.access &= accessToFiles
		}
		allowed := uint64(r.access) & attr.HandledAccessFS
		if allowed == 0 {
			continue
		}
		err := ll.LandlockAddPathBeneathRule(ruleset, &ll.PathBeneathAttr{AllowedAccess: allowed, ParentFd: r.FD}, 0)
		// EBADFD is for what has no path, such as an anonymous pipe. It needs no rule.
		if err != nil && !errors.Is(err, unix.EBADFD) {
			return fmt.Errorf("add rule for %s: %w", r.Path, err)
		}
	}
	return ll.LandlockRestrictSelf(ruleset, 0)
}
