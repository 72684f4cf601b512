package vm

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// unpack returns a directory that holds the files of some Debian packages. It
// keeps apt's state apart from the host's, so it needs no root and can fetch
// for any architecture.
func unpack(ctx context.Context, arch string, packages ...string) (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	cache = filepath.Join(cache, "nomad-driver-leaf", "vm", arch)
	if err := os.MkdirAll(filepath.Join(cache, "apt", "lists", "partial"), 0o755); err != nil {
		return "", err
	}
	lock, err := os.Open(cache)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return "", err
	}
	dir := filepath.Join(cache, fmt.Sprintf("%s-%.4x", packages[0], sha256.Sum256([]byte(strings.Join(packages, " ")))))
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	work, err := os.MkdirTemp(cache, "partial-")
	if err != nil {
		return "", err
	}
	err = download(ctx, apt{arch, filepath.Join(cache, "apt"), work}, packages)
	if err == nil {
		err = os.Rename(filepath.Join(work, "root"), dir)
	}
	return dir, errors.Join(err, os.RemoveAll(work))
}

type apt struct{ arch, state, workDir string }

func (a apt) run(ctx context.Context, program string, args ...string) (string, error) {
	var options []string
	for _, option := range []string{
		"APT::Architecture=" + a.arch, "APT::Architectures=" + a.arch, "Acquire::Languages=none",
		"Dir::State::lists=" + filepath.Join(a.state, "lists"), "Dir::State::status=" + os.DevNull, "Dir::Cache=" + a.state,
	} {
		options = append(options, "-o", option)
	}
	return output(ctx, a.workDir, program, append(options, args...)...)
}

func download(ctx context.Context, a apt, packages []string) error {
	if _, err := a.run(ctx, "apt-get", "update"); err != nil {
		return fmt.Errorf("a guest is made from Debian's packages, so the host must be Debian: %w", err)
	}
	args := []string{"download"}
	for _, name := range packages {
		if name == kernelPackage(a.arch) {
			// That package is empty, and names the current kernel's.
			depends, err := a.run(ctx, "apt-cache", "depends", name)
			if err != nil {
				return err
			}
			_, name, _ = strings.Cut(depends, "Depends: ")
			name, _, _ = strings.Cut(name, "\n")
		}
		args = append(args, name)
	}
	if _, err := a.run(ctx, "apt-get", args...); err != nil {
		return err
	}
	archives, err := filepath.Glob(filepath.Join(a.workDir, "*.deb"))
	if err != nil {
		return err
	}
	for _, archive := range archives {
		if _, err := output(ctx, a.workDir, "dpkg-deb", "-x", archive, "root"); err != nil {
			return err
		}
	}
	return nil
}

func kernelPackage(arch string) string { return "linux-image-" + arch }

func output(ctx context.Context, dir, program string, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "LC_ALL=C")
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %s", program, err, stderr.String())
	}
	return string(out), nil
}
