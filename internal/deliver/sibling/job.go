package sibling

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// What a job can get wrong, in the words of both a start and Review.
const (
	lifecycleFix      = `give this task lifecycle { hook = "prestart", sidecar = true }`
	notInGroup        = "This group has no task %q, so nothing is delivered to it; correct deliver.task"
	hasOwnCertificate = "Task %q has a certificate of its own, so nothing is delivered to it; remove the deliver block"
	startsTooSoon     = "Task %q may start before its files are in place, since Nomad starts all prestart tasks at once; " +
		"remove its lifecycle block, or have it wait for secrets/tls/cert.pem"
)

func checkName(supplier, name string) error {
	switch {
	case name == supplier:
		return errfix.JobErrorf("that is this task, which has the files already; name another task of the group")
	case taskfs.CheckName(name) != nil || name == sharedDir || name == claimsDir:
		return errfix.JobErrorf("that cannot be a task's name; name another task of the group")
	}
	return nil
}

func claimedBy(holder string) error {
	if holder == "" {
		return nil
	}
	return errfix.JobErrorf("task %q delivers to it already; keep one of the two deliver blocks", holder)
}

func lifecycleProblem(own *api.Task, settings config.Task) string {
	switch {
	case !isPrestart(own):
		return "Siblings may start before their files are in place, since this is not a prestart task; " + lifecycleFix
	case own.Lifecycle.Sidecar:
		return ""
	case settings.Command == "":
		return "The main tasks will never start, since they wait for this one to end; " + lifecycleFix
	default:
		return "Siblings' files will not be renewed once this task ends; " + lifecycleFix
	}
}

func isPrestart(task *api.Task) bool {
	return task.Lifecycle != nil && task.Lifecycle.Hook == api.TaskLifecycleHookPrestart
}

func taskNamed(group *api.TaskGroup, name string) *api.Task {
	if i := slices.IndexFunc(group.Tasks, func(task *api.Task) bool { return task.Name == name }); i >= 0 {
		return group.Tasks[i]
	}
	return nil
}

// Review returns what a start of the supplier would report, from the job alone. A warning
// is for what can work. suppliers says who delivers to each task, and Review adds to it.
func Review(group *api.TaskGroup, supplier *api.Task, settings config.Task, suppliers map[string]string) (mistakes, warnings []string) {
	allStartLater := supplier.Lifecycle == nil
	for _, block := range settings.Deliver {
		err := cmp.Or(checkName(supplier.Name, block.Task), checkNumericOwner(block.Owner), claimedBy(suppliers[block.Task]))
		suppliers[block.Task] = cmp.Or(suppliers[block.Task], supplier.Name)
		task := taskNamed(group, block.Task)
		switch {
		case err != nil:
			mistakes = append(mistakes, fmt.Sprintf("deliver to task %q: %v", block.Task, err))
		case task == nil:
			mistakes = append(mistakes, fmt.Sprintf(notInGroup, block.Task))
		case task.Driver == nomad.DriverName:
			mistakes = append(mistakes, fmt.Sprintf(hasOwnCertificate, block.Task))
		case isPrestart(task):
			warnings = append(warnings, fmt.Sprintf(startsTooSoon, block.Task))
		}
		allStartLater = allStartLater && task != nil && task.Lifecycle != nil && !isPrestart(task)
	}
	switch problem := lifecycleProblem(supplier, settings); {
	case problem == "" || len(settings.Deliver) == 0:
	case allStartLater:
		warnings = append(warnings, problem)
	default:
		mistakes = append(mistakes, problem)
	}
	return mistakes, warnings
}

// checkNumericOwner passes any name, since that depends on the node's accounts.
func checkNumericOwner(text string) (err error) {
	if isNumber(strings.Replace(text, ":", "", 1)) {
		_, err = lookUpOwner(text)
	}
	return err
}
