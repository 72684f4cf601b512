package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/cgroup"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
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
	// NomadValidate returns what the nomad on PATH has against a configuration,
	// or "" if nothing. An error means that it could not be asked.
	NomadValidate func(ctx context.Context, paths []string) (refusal string, err error)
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
		NomadValidate:     validateWithInstalledNomad,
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

func validateWithInstalledNomad(ctx context.Context, paths []string) (refusal string, err error) {
	_, err = exec.CommandContext(ctx, "nomad", append([]string{"config", "validate", "--"}, paths...)...).Output()
	exit, exited := errors.AsType[*exec.ExitError](err)
	if !exited || exit.ExitCode() != 1 || len(exit.Stderr) == 0 {
		return "", cmp.Or(ctx.Err(), err)
	}
	var reasons []string
	for line := range strings.Lines(string(exit.Stderr)) {
		line = strings.Trim(line, " \t\n*")
		isNoise := strings.HasPrefix(line, "WARNING") || strings.HasSuffix(line, " occurred:") || line == "Configuration is invalid"
		if line != "" && !isNoise {
			reasons = append(reasons, line)
		}
	}
	return cmp.Or(strings.Join(reasons, ", "), "it gives no reason"), nil
}
