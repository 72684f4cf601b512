package validate

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// Placeholders stand for what only a node knows. Each passes wherever its like could.
const (
	// marker is in every placeholder that is a name or a path.
	marker  = "not-known-yet"
	taskDir = "/" + marker
	// hostIP is on loopback, as a host network may be.
	hostIP    = "127.61.0.1"
	firstPort = 61000
)

// variables fills in a task's runtime variables, as far as the job shows them.
type variables struct {
	values map[string]string
	ports  map[string]port
	// mayAddPorts is set where the group's network block does not list them all.
	mayAddPorts bool
	// spelled maps each placeholder to the text that it stands for.
	spelled      map[string]string
	placeholders int
}

// port has the number on the host, and the one in the task's network.
type port struct{ host, inside int }

func newVariables(job *api.Job, group *api.TaskGroup, task *api.Task) *variables {
	v := &variables{
		ports: map[string]port{}, spelled: map[string]string{}, mayAddPorts: task.Resources != nil && len(task.Resources.Networks) > 0,
		values: map[string]string{"NOMAD_TASK_NAME": task.Name, "NOMAD_GROUP_NAME": valueOr(group.Name, "")},
	}
	for name, dir := range map[string]string{"NOMAD_TASK_DIR": "local", "NOMAD_SECRETS_DIR": "secrets", "NOMAD_ALLOC_DIR": "alloc"} {
		v.values[name], v.spelled[taskDir+"/"+dir] = taskDir+"/"+dir, "${"+name+"}"
	}
	for _, network := range withoutNil(group.Networks) {
		for _, p := range slices.Concat(network.ReservedPorts, network.DynamicPorts) {
			v.addPort(p)
		}
	}
	// A launch has an ID of its own, and a dispatch its own meta.
	if job.Periodic == nil && job.ParameterizedJob == nil {
		v.values["NOMAD_JOB_ID"], v.values["NOMAD_JOB_NAME"] = jobID(job), valueOr(job.Name, jobID(job))
		for _, meta := range []map[string]string{job.Meta, group.Meta, task.Meta} {
			for key, value := range meta {
				v.values["NOMAD_META_"+key] = value
			}
		}
	}
	if !slices.ContainsFunc(withoutNil(task.Templates), func(t *api.Template) bool { return valueOr(t.Envvars, false) }) {
		maps.Copy(v.values, task.Env)
	}
	maps.DeleteFunc(v.values, func(_, value string) bool { return strings.Contains(value, "${") })
	return v
}

// portLabel has the spelling of a variable's name.
var portLabel = strings.NewReplacer("-", "_").Replace

func (v *variables) addPort(p api.Port) {
	label, host := portLabel(p.Label), p.Value
	if host == 0 {
		host = v.newPort("${NOMAD_PORT_" + label + "}")
	}
	inside := cmp.Or(max(p.To, 0), host)
	v.ports[label], v.spelled[hostIP] = port{host, inside}, "${NOMAD_IP_"+label+"}"
	for prefix, value := range map[string]string{
		"NOMAD_PORT_": strconv.Itoa(inside), "NOMAD_ALLOC_PORT_": strconv.Itoa(inside), "NOMAD_HOST_PORT_": strconv.Itoa(host),
		"NOMAD_ADDR_": fmt.Sprintf("%s:%d", hostIP, host), "NOMAD_IP_": hostIP,
	} {
		v.values[prefix+label] = value
	}
}

// newPort returns a port that nothing else has.
func (v *variables) newPort(spelled string) int {
	v.placeholders++
	number := firstPort + v.placeholders%4000
	v.spelled[strconv.Itoa(number)] = spelled
	return number
}

var (
	// expression matches the escapes of HCL's templates, and the start of whatever they evaluate.
	expression   = regexp.MustCompile(`\$\$\{|%%\{|\$\{ *[\w.-]+ *\}|[$%]\{`)
	portVariable = regexp.MustCompile(`^NOMAD_(?:HOST_|ALLOC_)?(?:PORT|ADDR|IP)_(.+)`)
	ownVariable  = regexp.MustCompile(`^LEAF_(?:[A-Z]+_FILE|DIR|SPIFFE_ID)$`)
)

// expand reports known = false if any part of the text is up to the node. It fails for a
// variable that Nomad is sure not to have.
func (v *variables) expand(text string) (expanded string, known bool, err error) {
	known = true
	expanded = expression.ReplaceAllStringFunc(text, func(match string) string {
		if match == "$${" || match == "%%{" {
			return match[1:]
		}
		name := strings.Trim(match, "$%{ }")
		value, ok := v.values[name]
		if known = known && ok; !ok {
			err = cmp.Or(err, v.checkName(name))
		}
		return value
	})
	return expanded, known, err
}

func (v *variables) checkName(name string) error {
	unknown := fmt.Errorf("Unknown variable: There is no variable named %.64q", name) //nolint:staticcheck // these are Nomad's words
	if ownVariable.MatchString(name) {
		return errfix.With(unknown, `Nomad does not know the driver's variables, so write a path such as "${NOMAD_SECRETS_DIR}/tls/cert.pem"`)
	}
	if match := portVariable.FindStringSubmatch(name); match != nil && !v.mayAddPorts {
		// Nomad adds ports for sidecars and for exposed checks.
		label := portLabel(match[1])
		if _, listed := v.ports[label]; !listed && !strings.HasPrefix(label, "connect_") && !strings.HasPrefix(label, "svc_") {
			return errfix.With(unknown, "check the port's label in the group's network block")
		}
	}
	return nil
}

// respell puts the job's own text in the place of each placeholder in a message.
func (v *variables) respell(message string) string {
	var pairs []string
	for _, placeholder := range slices.Backward(slices.Sorted(maps.Keys(v.spelled))) {
		pairs = append(pairs, placeholder, v.spelled[placeholder])
	}
	return strings.NewReplacer(pairs...).Replace(message)
}
