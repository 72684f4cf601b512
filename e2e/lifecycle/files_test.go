package lifecycle_test

import (
	"testing"
	"time"

	consul "github.com/hashicorp/consul/api"
	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// A task of raw_exec is root, so all of its files are its own. Before 1.8 a leaf task
// is nobody, and they are not.
func TestSameFilesAsRawExec(t *testing.T) {
	archive := cluster.ServeArchive(t)
	compareDrivers(t, []parityCase{
		{
			name: "private templates", script: "cat local/a/b/value secrets/value value; " + serving, since: 8,
			change: func(j job) {
				for _, path := range []string{"local/a/b/value", "secrets/value", "value"} {
					j.task.Templates = append(j.task.Templates, &nomad.Template{
						DestPath: &path, EmbeddedTmpl: new(`{{ keyOrDefault "` + *j.ID + `" "first" }} `), Perms: new("0600"),
						ChangeMode: new("noop"), Wait: &nomad.WaitConfig{Min: new(time.Millisecond), Max: new(time.Second)},
					})
				}
			},
			act: func(t *testing.T, r run) string {
				_, err := r.c.Consul.KV().Put(&consul.KVPair{Key: r.job.ID, Value: []byte("second")}, nil)
				testkit.Must(t, err)
				cluster.Until(t, "the templates to be rendered again", func() bool {
					return r.ReadFile(t, "local/a/b/value")+r.ReadFile(t, "secrets/value")+r.ReadFile(t, "value") == "second second second "
				})
				output, _ := r.exec(t, `cd "$NOMAD_TASK_DIR/.."; cat local/a/b/value secrets/value value; stat -c %a value; touch local/a/b/beside`)
				return output
			},
			want: []string{`"first first first ready\n"`, "second second second 600"},
		},
		{
			name: "artifact", since: 8, want: []string{`"key\nconf\nmore\n"`, "code=0"},
			script: "set -e; cd local/app; cat key; echo more >>conf; cat conf; mkdir cache; chmod 700 .; rm key",
			change: func(j job) { j.task.Artifacts = []*nomad.TaskArtifact{{GetterSource: &archive}} },
		},
		{
			name: "dispatch payload", since: 8, want: []string{`"payload done"`, "code=0"},
			script: "set -e; printf ' done' >>local/in/payload; mv local/in/payload local/in/out; cat local/in/out",
			change: func(j job) {
				j.ParameterizedJob = &nomad.ParameterizedJobConfig{Payload: "required"}
				j.task.DispatchPayload = &nomad.DispatchPayloadConfig{File: "in/payload"}
			},
		},
		{
			name: "shared alloc", since: 8, want: []string{`"init\nmain\ninit\nmain\ninit\nmain\n"`, "code=0"},
			script: `set -e; for dir in . data tmp; do cd "$NOMAD_ALLOC_DIR/$dir/made/deep"; echo main >>file; cat file; mkdir more; mv file more/; done`,
			change: func(j job) {
				first := newJob(j.task.Driver, `for dir in . data tmp; do cd "$NOMAD_ALLOC_DIR/$dir"; mkdir -p made/deep; echo init >made/deep/file; done`).task
				first.Name, first.Lifecycle = "init", &nomad.TaskLifecycle{Hook: "prestart"}
				j.group.Tasks = append(j.group.Tasks, first)
			},
		},
	})
}
