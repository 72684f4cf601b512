package sandbox

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"
)

// dropPrivileges arranges that no program started from this thread gets a
// capability beyond keep, even as root, or gains anything from a setuid file. The
// thread keeps its own, which it needs to switch its children's user.
func dropPrivileges(privileged bool, keep ...uintptr) error {
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("set no_new_privs: %w", err)
	}
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	if err := unix.Capget(&header, &sets[0]); err != nil {
		return fmt.Errorf("read capabilities: %w", err)
	}
	if slices.Contains(keep, unix.CAP_NET_BIND_SERVICE) && sets[0].Permitted&(1<<unix.CAP_NET_BIND_SERVICE) == 0 {
		return errors.New("allow_low_ports is set, but the Nomad client has no CAP_NET_BIND_SERVICE to pass on; " +
			"give the client that capability, or remove the setting")
	}
	// Clearing the inheritable set clears the ambient one too.
	sets[0].Inheritable, sets[1].Inheritable = 0, 0
	if err := unix.Capset(&header, &sets[0]); err != nil {
		return fmt.Errorf("clear inheritable capabilities: %w", err)
	}
	if !privileged {
		return nil
	}
	for capability := uintptr(0); ; capability++ {
		if slices.Contains(keep, capability) {
			continue
		}
		switch err := unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0); {
		case errors.Is(err, unix.EINVAL):
			return nil // past the last one that this kernel has
		case err != nil:
			return fmt.Errorf("drop capability %d: %w", capability, err)
		}
	}
}
