package account

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
	"strings"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// getentTimeout is a variable so that tests need not wait for it.
var getentTimeout = 10 * time.Second

const exitNotFound = 2

// getent returns the line that the host has for key in an NSS database.
func getent(database, key string) (string, error) {
	if strings.ContainsRune(key, 0) {
		return "", ErrNotFound
	}
	program, err := exec.LookPath("getent")
	if err != nil {
		program = "/usr/bin/getent" // the agent's PATH may be empty
	}
	ctx, cancel := context.WithTimeout(context.Background(), getentTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, program, database, "--", key)
	cmd.WaitDelay = time.Second
	out, err := cmd.Output()
	switch {
	case err == nil:
		line, _, _ := strings.Cut(string(out), "\n")
		return line, nil
	case cmd.ProcessState.ExitCode() == exitNotFound:
		return "", ErrNotFound
	case errors.Is(err, fs.ErrNotExist): // a host without getent has only its files
		return "", ErrNotFound
	case ctx.Err() != nil:
		err = fmt.Errorf("no answer within %s", getentTimeout)
	}
	return "", errfix.With(unavailable(fmt.Errorf("getent %s %.64q: %w", database, key, err)),
		"check the sources in /etc/nsswitch.conf")
}

// entry is getent for a database whose lines have count fields.
func entry(database, key string, count int) ([]string, error) {
	line, err := getent(database, key)
	if err != nil {
		return nil, err
	}
	fields := strings.Split(line, ":")
	if len(fields) != count {
		// The line is left out because it may hold a password's hash.
		return nil, unavailable(fmt.Errorf("getent %s %.64q printed %d fields, not %d", database, key, len(fields), count))
	}
	return fields, nil
}
