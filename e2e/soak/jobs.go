package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

// A mode is one way for a peer to learn of new files.
type mode struct {
	name string
	// tasks is HCL in which @PEER@ stands for the command and its arguments.
	tasks string
}

const (
	restartMode = "restart"
	noopMode    = "noop"
	socketMode  = "socket"
	volumeMode  = "volume"
)

var modes = []mode{
	{"signal", leafPeer(`change_mode = "signal"`)},
	{restartMode, leafPeer(`
		change_mode = "restart"
		splay       = "1s"`)},
	{noopMode, leafPeer(`change_mode = "noop"`)},
	{socketMode, leafPeer(`workload_api = true`)},
	{volumeMode, `
		volume "data" {
			type   = "host"
			source = "data"
		}
		task "peer" {
			driver = "leaf"
			volume_mount {
				volume      = "data"
				destination = "/data"
			}
			config {
				service = "peer"
				@PEER@
				change_mode = "restart"
				splay       = "1s"
			}
		}`},
	{"script", leafPeer(`
		change_mode = "script"
		change_script {
			command = "/bin/sh"
			args    = ["-c", "kill -HUP $(cat ${NOMAD_TASK_DIR}/pid)"]
		}`)},
	{"sibling", `
		task "certs" {
			driver = "leaf"
			lifecycle {
				hook    = "prestart"
				sidecar = true
			}
			config {
				service = "peer"
				deliver {
					task        = "peer"
					owner       = "0:0"
					change_mode = "signal"
				}
			}
		}
		task "peer" {
			driver = "raw_exec"
			config {
				@PEER@
			}
		}`},
}

func leafPeer(reload string) string {
	return `
		task "peer" {
			driver = "leaf"
			config {
				service = "peer"
				@PEER@
				` + reload + `
			}
		}`
}

// peer is one running job.
type peer struct {
	name string
	mode string
	node *node
	job  *cluster.Job
	task *cluster.Task
}

// startPeer runs a job that Nomad will not restart, so that a task
// which is stopped stays so, and is seen.
func (w *world) startPeer(t cluster.TB, n *node, m mode) *peer {
	p := &peer{name: fmt.Sprintf("%s-%s-%d", n.nomad.Name, m.name, len(w.allocIDs)), mode: m.name, node: n}
	command := fmt.Sprintf(`command = "@BIN@/peer"
		args = ["-shared", %q, "-ip", %q, "-reread=%t", "-volume=%t", "-named=%t"]`,
		w.shared, n.host.IP, m.name == noopMode, m.name == volumeMode, w.issuer == "servers")
	p.job, p.task = w.place(t, n, p.name, "peer", "attempts = 0", strings.Replace(m.tasks, "@PEER@", command, 1))
	// Not WaitRunning: a peer that dies of its first act is for the checker to count.
	cluster.Eventually(t, p.name+" to start", func() error {
		_, err := os.Stat(w.sharedFile(p, ".journal"))
		return err
	})
	w.checker.watch(p, w.sharedFile(p, ".journal"))
	return p
}

// place returns a job's main task once it has started or died. A restarted Nomad client may hand out
// a dynamic user that is taken, and the job then gets another allocation, as it would by rescheduling.
func (w *world) place(t cluster.TB, n *node, id, main, restart, tasks string) (*cluster.Job, *cluster.Task) {
	job := w.runOn(t, n, id, restart, tasks)
	task, userTaken := job.Task(t, main), false
	w.allocIDs = append(w.allocIDs, task.AllocID)
	cluster.Until(t, id+" to start", func() bool {
		states := task.Alloc(t).TaskStates
		for _, state := range states {
			userTaken = userTaken || slices.ContainsFunc(state.Events, func(e *nomad.TaskEvent) bool { return strings.Contains(e.DisplayMessage, "is in use by task") })
		}
		return userTaken || states[main] != nil && states[main].State != "pending"
	})
	if !userTaken {
		return job, task
	}
	t.Logf("            Nomad gave %s a user that was taken", id)
	collect(t, job, task)
	return w.place(t, n, id+"-again", main, restart, tasks)
}

// runOn runs a job that Nomad will not move. restart is added to its restart block.
func (w *world) runOn(t cluster.TB, n *node, id, restart, tasks string) *cluster.Job {
	return w.Run(t, fmt.Sprintf(`job %q {
		constraint {
			attribute = "${node.unique.name}"
			value     = %q
		}
		group "g" {
			restart {
				mode = "fail"
				%s
			}
			reschedule {
				attempts  = 0
				unlimited = false
			}
			%s
		}
	}`, id, n.nomad.Name, restart, tasks))
}

func (w *world) sharedFile(p *peer, extension string) string {
	return filepath.Join(w.shared, p.task.AllocID+extension)
}

func (w *world) stopPeer(t cluster.TB, p *peer) {
	w.checker.release(p)
	_ = os.Remove(w.sharedFile(p, ".address")) // absent if it never listened
	w.stopJob(t, p.job, p.task, 0)
}

// stopJob wants so many restarts until now.
func (w *world) stopJob(t cluster.TB, job *cluster.Job, task *cluster.Task, restarts uint64) {
	for name, state := range task.Alloc(t).TaskStates {
		if state.State == "dead" || state.Restarts != restarts {
			w.checker.count(taskStopped, job.ID+"/"+name, "Nomad says that it is %s, after %d restarts and not %d", state.State, state.Restarts, restarts)
		}
	}
	collect(t, job, task)
}

// collect stops a job, and has the client remove its allocation.
func collect(t cluster.TB, job *cluster.Job, task *cluster.Task) {
	job.Stop(t)
	cluster.Eventually(t, job.ID+" to be collected", func() error {
		if _, err := os.Stat(task.AllocDir); err != nil {
			return nil
		}
		return cmp.Or(task.Client.API.Allocations().GC(&nomad.Allocation{ID: task.AllocID}, nil), errors.New("it is still there"))
	})
}

func (w *world) stopVisitors(t cluster.TB) {
	for _, p := range w.visitors {
		w.stopPeer(t, p)
	}
	w.visitors = nil
}
