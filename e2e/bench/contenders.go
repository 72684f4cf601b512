package main

import (
	"fmt"
	"strings"
)

// A contender is one way to run a task.
type contender struct {
	name string
	// issuer is the plugin's on the client that runs it.
	issuer string
	// released runs the first release's plugin, on a client of its own.
	released bool
	// clientHCL is added to that client's configuration.
	clientHCL string
	// group is added to the group block.
	group string
	// task is the body of the task block. Each allocation of a job gets a
	// service of its own: @JOB@, a hyphen and its index.
	task string
	// certFile and keyFile are under secrets/, and empty if it has neither.
	certFile, keyFile string
}

const (
	sleep = `
		command = "/bin/sleep"
		args    = ["86400"]`
	leafService = `
		service = "@JOB@-${NOMAD_ALLOC_INDEX}"`
	leafTask = `
		driver = "leaf"
		config {` + leafService + sleep + `
			change_mode = "noop"
		}`
	rawExecTask = `
		driver = "raw_exec"
		config {` + sleep + `
		}`
	withLeaf  = `{{ with caLeaf (printf "@JOB@-%s" (env "NOMAD_ALLOC_INDEX")) }}`
	everyRoot = `{{ range caRoots }}{{ .RootCertPEM }}{{ end }}`
	tuning    = `
		splay = "0s"
		wait {
			min = "10ms"
			max = "100ms"
		}`
)

var (
	leafAgent   = leaf("leaf, agent", "agent", leafTask, "")
	leafServers = leaf("leaf, servers", "servers", leafTask, "")
	leafPolled  = leaf("leaf, with statistics", "servers", leafTask, "telemetry { publish_allocation_metrics = true }")
	leafFiles   = leaf("leaf, no command", "servers", "driver = \"leaf\"\nconfig {"+leafService+"\n}", "")

	releaseAgent   = leafAgent.asReleased()
	releaseServers = leafServers.asReleased()
	releasePolled  = leafPolled.asReleased()

	rawExec        = contender{name: "raw_exec", issuer: "agent", task: rawExecTask}
	threeTemplates = contender{name: "three templates", issuer: "agent", certFile: "cert.pem", keyFile: "key.pem", task: rawExecTask +
		template("cert.pem", withLeaf+"{{ .CertPEM }}{{ end }}", "") +
		template("key.pem", withLeaf+"{{ .PrivateKeyPEM }}{{ end }}", "") +
		template("ca.pem", everyRoot, "")}
	tunedTemplate = contender{name: "tuned template", issuer: "agent", certFile: "combined.pem", keyFile: "combined.pem", task: rawExecTask +
		template("combined.pem", withLeaf+"{{ .PrivateKeyPEM }}{{ .CertPEM }}{{ end }}", tuning) +
		template("ca.pem", everyRoot, tuning)}

	bothIssuers = []contender{leafAgent, leafServers}
	field       = []contender{leafAgent, leafServers, rawExec, threeTemplates, tunedTemplate}
	// everyone is in the order of the report.
	everyone = []contender{leafAgent, leafServers, leafPolled, leafFiles, releaseAgent, releaseServers, releasePolled, rawExec, threeTemplates, tunedTemplate}
)

func leaf(name, issuer, task, clientHCL string) contender {
	return contender{name: name, issuer: issuer, clientHCL: clientHCL, task: task, certFile: "tls/cert.pem", keyFile: "tls/key.pem"}
}

func (c contender) asReleased() contender {
	c.name, c.released = strings.Replace(c.name, "leaf", "first release", 1), true
	return c
}

// client names the Nomad client that runs it.
func (c contender) client() string {
	if c.released {
		return c.issuer + "-released"
	}
	return c.issuer
}

func template(file, text, settings string) string {
	return fmt.Sprintf(`
		template {
			destination = "secrets/%s"
			data        = %q
			change_mode = "noop"%s
		}`, file, text, settings)
}

func (c contender) isLeaf() bool { return strings.Contains(c.task, `driver = "leaf"`) }

// job returns count tasks for one node. With neither a deployment nor a second
// attempt, nothing but the start itself is measured.
func (c contender) job(id, node string, count int, logs bool) string {
	return strings.ReplaceAll(fmt.Sprintf(`job "@JOB@" {
		constraint {
			attribute = "${node.unique.name}"
			value     = %q
		}
		update { max_parallel = 0 }
		group "g" {
			count = %d
			%s
			ephemeral_disk { size = 10 }
			restart { attempts = 0 }
			reschedule {
				attempts  = 0
				unlimited = false
			}
			task "t" {
				%s
				logs {
					disabled      = %t
					max_files     = 1
					max_file_size = 1
				}
				resources {
					cpu    = 100
					memory = 128
				}
			}
		}
	}`, node, count, c.group, c.task, !logs), "@JOB@", id)
}
