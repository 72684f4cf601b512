package driver

import (
	"context"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver/workloadapi"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
)

// socketLink keeps clear of state_dir, which may be long, and which tasks cannot see.
func socketLink(spec TaskSpec) *workloadapi.Link {
	if !spec.Config.WorkloadAPI {
		return nil
	}
	return workloadapi.NewLink(spec.secretsDir(), config.DefaultStateDir()+"-sockets", spec.AllocID+"/"+spec.Name)
}

// subscribeSockets serves the Workload API to the task and to each sibling that asks for it.
func (t *task) subscribeSockets() {
	if t.Config.WorkloadAPI {
		t.sockets = append(t.sockets, workloadapi.New(workloadapi.Task{Name: t.Name, InSecrets: t.inSecrets, IsTasks: t.hasProcess, Link: t.SocketLink}))
	}
	for _, s := range t.siblings.Siblings() {
		if s.WantsWorkloadAPI() {
			t.sockets = append(t.sockets, workloadapi.New(workloadapi.Task{Name: s.Name(), InSecrets: s.InSecrets}))
		}
	}
	for _, socket := range t.sockets {
		t.rotator.Subscribe(socket.Subscriber())
	}
}

func (t *task) inSecrets(use func(*taskfs.Dir, taskfs.Owner) error) error {
	secrets, err := taskfs.OpenDir(t.AllocDir, t.Name, "secrets")
	if err != nil {
		return err
	}
	defer secrets.Close()
	return use(secrets, taskfs.Owner{UID: int(t.UID), GID: int(t.GID)})
}

// hasProcess tells a task from a neighbour with the same user, whom Landlock keeps from
// its files but not from a socket. It waits for the shim, since a program may call before
// its start has returned.
func (t *task) hasProcess(ctx context.Context, pid int) bool {
	select {
	case <-t.attached:
		return t.Shim.IsAbove(pid)
	case <-ctx.Done():
		return false
	}
}

func (t *task) closeSockets() {
	for _, socket := range t.sockets {
		socket.Close()
	}
}
