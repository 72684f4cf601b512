package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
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
)

var modes = []mode{
	{"signal", leafPeer(`change_mode = "signal"`)},
	{restartMode, leafPeer(`
		change_mode = "restart"
		splay       = "1s"`)},
	{noopMode, leafPeer(`change_mode = "noop"`)},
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

// startPeer runs a job that Nomad will neither restart nor move, so that a task
// which is stopped stays so, and is seen.
func (w *world) startPeer(t cluster.TB, n *node, m mode) *peer {
	p := &peer{name: fmt.Sprintf("%s-%s-%d", n.nomad.Name, m.name, len(w.allocIDs)), mode: m.name, node: n}
	command := fmt.Sprintf(`command = "@BIN@/peer"
		args = ["-shared", %q, "-ip", %q, "-reread=%t"]`, w.shared, n.host.IP, m.name == noopMode)
	p.job = w.Run(t, fmt.Sprintf(`job %q {
		constraint {
			attribute = "${node.unique.name}"
			value     = %q
		}
		group "g" {
			restart {
				attempts = 0
				mode     = "fail"
			}
			reschedule {
				attempts  = 0
				unlimited = false
			}
			%s
		}
	}`, p.name, n.nomad.Name, strings.Replace(m.tasks, "@PEER@", command, 1)))
	p.task = p.job.Task(t, "peer")
	w.allocIDs = append(w.allocIDs, p.task.AllocID)
	// Not WaitRunning: a peer that dies of its first act is for the checker to count.
	cluster.Eventually(t, p.name+" to start", func() error {
		_, err := os.Stat(w.sharedFile(p, ".journal"))
		return err
	})
	w.checker.watch(p, w.sharedFile(p, ".journal"))
	return p
}

func (w *world) sharedFile(p *peer, extension string) string {
	return filepath.Join(w.shared, p.task.AllocID+extension)
}

// stopPeer also has the client collect the allocation.
func (w *world) stopPeer(t cluster.TB, p *peer) {
	w.checker.release(p)
	for name, state := range p.task.Alloc(t).TaskStates {
		if state.State == "dead" || state.Restarts > 0 {
			w.checker.count(taskStopped, p.name+"/"+name, "Nomad says that it is %s, after %d restarts", state.State, state.Restarts)
		}
	}
	_ = os.Remove(w.sharedFile(p, ".address")) // absent if it never listened
	p.job.Stop(t)
	cluster.Eventually(t, p.name+" to be collected", func() error {
		if _, err := os.Stat(p.task.AllocDir); err != nil {
			return nil
		}
		return cmp.Or(p.node.nomad.API.Allocations().GC(&nomad.Allocation{ID: p.task.AllocID}, nil), errors.New("it is still there"))
	})
}

func (w *world) stopVisitors(t cluster.TB) {
	for _, p := range w.visitors {
		w.stopPeer(t, p)
	}
	w.visitors = nil
}
