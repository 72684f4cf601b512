package cluster

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// A keeper is a second copy of this program that starts a cluster's processes.
// As their subreaper it remains the ancestor of everything they start, however
// detached, so it knows exactly what is the cluster's. When its standard input
// closes, which even SIGKILL brings about, it removes all of it.
type keeper struct {
	cmd *exec.Cmd

	mu       sync.Mutex
	requests io.WriteCloser
	replies  *json.Decoder
}

type spawnRequest struct {
	Path      string
	Args, Env []string
	Log       string
}

type spawnReply struct {
	PID   int
	Error string
}

const keeperName = "leaf-cluster-keeper"

// Entered from init so that no test package or program has to remember it.
func init() {
	if len(os.Args) != 2 || os.Args[0] != keeperName {
		return
	}
	if err := keep(os.Args[1]); err != nil {
		fmt.Fprintln(os.Stderr, keeperName+":", err)
		os.Exit(1)
	}
	os.Exit(0)
}

func startKeeper(dir string) (*keeper, error) {
	cmd := &exec.Cmd{
		Path:        "/proc/self/exe",
		Args:        []string{keeperName, dir},
		Env:         []string{"GORACE=atexit_sleep_ms=0"},
		Stderr:      os.Stderr,
		SysProcAttr: &syscall.SysProcAttr{Setsid: true}, // out of reach of Ctrl-C
	}
	requests, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	replies, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("start the cluster's keeper: %w", err)
	}
	return &keeper{cmd: cmd, requests: requests, replies: json.NewDecoder(replies)}, nil
}

func (k *keeper) spawn(request spawnRequest) (pid int, err error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if err := json.NewEncoder(k.requests).Encode(request); err != nil {
		return 0, err
	}
	var reply spawnReply
	if err := k.replies.Decode(&reply); err != nil {
		return 0, err
	}
	if reply.Error != "" {
		return 0, errors.New(reply.Error)
	}
	return reply.PID, nil
}

func (k *keeper) close() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	if err := errors.Join(k.requests.Close(), k.cmd.Wait()); err != nil {
		return fmt.Errorf("clean up the cluster: %w", err)
	}
	return nil
}

func keep(dir string) error {
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("become a subreaper: %w", err)
	}
	// Caught, not ignored: children would inherit an ignored signal.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, syscall.SIGCHLD)
	go func() {
		for range exits {
			reapChildren()
		}
	}()

	parents := claimCgroupParents()
	requests, replies := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for {
		var request spawnRequest
		if requests.Decode(&request) != nil {
			break
		}
		var reply spawnReply
		var err error
		if reply.PID, err = spawn(dir, request); err != nil {
			reply.Error = err.Error()
		}
		if replies.Encode(reply) != nil {
			break
		}
	}
	defer parents.release()
	return cleanUp(dir)
}

func spawn(dir string, request spawnRequest) (pid int, err error) {
	null, err := os.Open(os.DevNull)
	if err != nil {
		return 0, err
	}
	defer null.Close()
	log, err := os.OpenFile(request.Log, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return 0, err
	}
	defer log.Close()
	return syscall.ForkExec(request.Path, request.Args, &syscall.ProcAttr{
		Dir:   dir,
		Env:   request.Env,
		Files: []uintptr{null.Fd(), log.Fd(), log.Fd()},
		Sys:   &syscall.SysProcAttr{Setpgid: true},
	})
}

func reapChildren() {
	for {
		if pid, err := unix.Wait4(-1, nil, unix.WNOHANG, nil); pid <= 0 && !errors.Is(err, unix.EINTR) {
			return
		}
	}
}
