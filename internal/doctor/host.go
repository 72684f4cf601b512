package doctor

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/sandbox"
)

// Host is what the checks take from the machine, beyond its files and network.
// The Nomad client is assumed to have the same user and environment.
type Host struct {
	UID               int
	Cgroups           cgroup.Mode
	LandlockABI       int
	CanMount          bool
	ClockSynchronised bool

	Getenv func(string) string
	Now    func() time.Time
	// NoExec reports whether a path's file system forbids running programs.
	NoExec func(path string) bool
	// NomadVersion returns the release of the nomad on PATH.
	NomadVersion func(context.Context) (string, error)
}

// ThisHost describes the machine that this process runs on.
func ThisHost() Host {
	clock, err := unix.Adjtimex(&unix.Timex{}) // with no mode set, it only reads
	return Host{
		UID:               os.Geteuid(),
		Cgroups:           cgroup.Detect(),
		LandlockABI:       sandbox.LandlockABI(),
		CanMount:          hasCapability(unix.CAP_SYS_ADMIN),
		ClockSynchronised: err == nil && clock != unix.TIME_ERROR,
		Getenv:            os.Getenv,
		Now:               time.Now,
		NoExec:            isNoExec,
		NomadVersion:      installedNomadVersion,
	}
}

func hasCapability(capability uint) bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[capability/32].Effective&(1<<(capability%32)) != 0
}

func isNoExec(path string) bool {
	var fs unix.Statfs_t
	return unix.Statfs(path, &fs) == nil && fs.Flags&unix.ST_NOEXEC != 0
}

func installedNomadVersion(ctx context.Context) (release string, err error) {
	out, err := exec.CommandContext(ctx, "nomad", "version").Output()
	if err == nil {
		_, err = fmt.Sscanf(string(out), "Nomad v%s", &release)
	}
	return release, err
}
