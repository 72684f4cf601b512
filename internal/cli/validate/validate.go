// Package validate finds in a job the mistakes that the driver would report at a start.
// It calls the code that a start does, with placeholders for what only a node can know.
package validate

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/deliver/sibling"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/issuer"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
)

// Node is the rules to check a job against.
type Node struct {
	config.Plugin
	issuer.Capabilities
}

// Finding is one thing that is wrong with a task.
type Finding struct {
	Group, Task, Message string
	// Warning marks what may be meant, or may work.
	Warning bool
}

// Check returns the findings and the number of leaf tasks. With no node, it reports only
// what every node would. namespace applies if the job names none.
func Check(job *api.Job, namespace string, node *Node) (findings []Finding, tasks int) {
	for _, declared := range job.TaskGroups {
		group := *declared
		group.Tasks = withSidecars(declared)
		suppliers := map[string]string{}
		for _, task := range group.Tasks {
			if task.Driver != nomad.DriverName {
				continue
			}
			c := &checker{job: job, group: group, task: task, node: node, variables: newVariables(job, &group, task)}
			c.id = nomad.Task{Name: task.Name, Group: valueOr(group.Name, ""), JobID: launchID(job), Namespace: cmp.Or(valueOr(job.Namespace, ""), namespace)}
			c.run(suppliers)
			findings, tasks = append(findings, c.findings...), tasks+1
		}
	}
	return findings, tasks
}

func jobID(job *api.Job) string { return valueOr(job.ID, valueOr(job.Name, "")) }

// launchID is the ID that the driver is told.
func launchID(job *api.Job) string {
	id := jobID(job)
	if job.ParameterizedJob != nil {
		id += "/dispatch-0-00000000"
	}
	if job.Periodic != nil {
		id += "/periodic-0"
	}
	return id
}

// checker checks one task.
type checker struct {
	*variables

	job   *api.Job
	group api.TaskGroup
	task  *api.Task
	node  *Node

	id       nomad.Task
	settings config.Task
	findings []Finding
}

func (c *checker) report(warning bool, messages ...string) {
	for _, message := range messages {
		c.findings = append(c.findings, Finding{c.id.Group, c.task.Name, c.respell(message), warning})
	}
}

func (c *checker) run(suppliers map[string]string) {
	var err error
	if c.settings, err = c.decode(c.task.Config); err != nil {
		c.report(errors.Is(err, errUndecided), err.Error())
		return
	}
	for _, err := range []error{c.checkProxy(), c.checkMounts(), c.checkCertificate(), c.checkUser(), c.checkDNS()} {
		if err != nil {
			c.report(false, err.Error())
		}
	}
	c.checkReloadAddresses()
	c.checkSiblings(suppliers)
	c.checkStagger()
}

func (c *checker) checkSiblings(suppliers map[string]string) {
	for _, block := range c.settings.Deliver {
		if isPlaceholder(block.Task) {
			c.group.Tasks = append(withoutNil(c.group.Tasks), &api.Task{Name: block.Task})
			delete(suppliers, block.Task) // another task's variable may have had this placeholder
		}
	}
	mistakes, warnings := sibling.Review(&c.group, c.task, c.settings, suppliers)
	c.report(false, mistakes...)
	c.report(true, warnings...)
}

func (c *checker) checkStagger() {
	if c.settings.Stagger == 0 {
		return
	}
	_, slotGiven := c.task.Config["stagger_slot"]
	count, kind := valueOr(c.group.Count, 1), valueOr(c.job.Type, "")
	switch _, shared := c.settings.SlotFor(max(count-1, 0)); {
	case !slotGiven && (kind == api.JobTypeSystem || kind == api.JobTypeSysbatch):
		c.report(true, `Every allocation of a system job has the index 0, so all restart together; set stagger_slot from the node, as in "${meta.slot}"`)
	case c.settings.StaggerSlot != nil && count > 1:
		c.report(true, fmt.Sprintf("The group's %d allocations all have stagger_slot %d, so they restart together; remove stagger_slot", count, *c.settings.StaggerSlot))
	case !slotGiven && shared != "":
		c.report(true, shared)
	}
}
