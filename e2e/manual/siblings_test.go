package manual

import (
	"fmt"
	"os"
	"os/user"
	"regexp"
	"strings"
	"testing"

	nomad "github.com/hashicorp/nomad/api"
	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

const (
	siblingsPage = "docs/siblings.md"
	needsMount   = "delivery mounts a tmpfs"

	logsHangups = "trap 'echo hangup' HUP; trap 'exit 0' INT TERM; echo start; " + idle
)

func deliver(task, owner, mode string) string {
	return fmt.Sprintf("deliver {\ntask = %q\nowner = %q\nchange_mode = %q\n}\n", task, owner, mode)
}

// supplying is a supplier in a group whose main task, "app", logs each SIGHUP.
func supplying(task, owner, mode string) job {
	return job{task: sidecar, config: deliver(task, owner, mode), group: rawExec("app", logsHangups)}
}

// pagesGroup is the job that the page begins with, with a script in the place of Docker.
func pagesGroup(t *testing.T) string {
	t.Helper()
	group := codeBlock(t, siblingsPage, `group "site"`)
	docker := regexp.MustCompile(`(?s)task "nginx" \{.*?\}`).FindString(group)
	return fmt.Sprintf("job \"site\" {\n%s}", replace(t, group, docker, rawExec("nginx", logsHangups)))
}

func TestSiblingsPagesGroup(t *testing.T) {
	testkit.NeedRoot(t, needsMount)
	n := serversNode(share(t))
	site := n.run(t, pagesGroup(t))
	certs, nginx := site.Task(t, "certs"), site.Task(t, "nginx")
	wantOutput(t, nginx, "start\n")

	var mount unix.Statfs_t
	testkit.Must(t, unix.Statfs(nginx.Path("secrets"), &mount))
	const flags = unix.ST_NOEXEC | unix.ST_NOSUID | unix.ST_NODEV
	equal(t, "the type of secrets/", int64(mount.Type), unix.TMPFS_MAGIC) //nolint:unconvert // its type varies with the architecture
	equal(t, "its flags", mount.Flags&flags, flags)
	equal(t, "its size", mount.Blocks*uint64(mount.Bsize), 1<<20)
	_, err := os.Stat(certs.AllocDir + "/.leaf-suppliers")
	testkit.Must(t, err)

	// A supplier ignores signals, even this one.
	testkit.Must(t, n.c.Nomad.Allocations().Signal(certs.Alloc(t), nil, certs.Name, "SIGKILL"))
	n.renew(t, certs)
	wantOutput(t, nginx, "start\nhangup\n")
	equal(t, "the supplier's restarts", certs.WaitRunning(t).Restarts, 0)
	testkit.Must(t, missing(n.client.Log(), "leaf/checking-permission-only"))
}

func TestSiblingsShareTheSuppliersKeyUnderTheirOwnOwners(t *testing.T) {
	testkit.NeedRoot(t, needsMount)
	n := serversNode(share(t))
	// Unlike most accounts, this one has a group of another number.
	games, err := user.Lookup("games")
	testkit.Must(t, err)
	owners := map[string]string{"999:70": "999:70", "999": "999:999", "games": games.Uid + ":" + games.Gid, "root:games": "0:" + games.Gid}

	// A supplier may have a command.
	supplier := job{script: idle, task: sidecar, config: "change_mode = \"noop\"\nkey_perms = \"0640\"\npkcs12 { password = \"secret\" }\n"}
	names := map[string]string{}
	for owner := range owners {
		names[owner] = uniqueName("app")
		supplier.config += deliver(names[owner], owner, "noop")
		supplier.group += rawExec(names[owner], "cd secrets/tls; stat -L -c '%u:%g %a' key.pem keystore.p12; "+idle) + "\n"
	}
	supplied := n.run(t, supplier.hcl())
	leaf := supplied.Task(t, "task").Certificate(t).Leaf
	for owner, want := range owners {
		app := supplied.Task(t, names[owner])
		wantOutput(t, app, strings.Repeat(want+" 640\n", 2))
		equal(t, "whether it has the supplier's certificate", app.Certificate(t).Leaf.Equal(leaf), true)
	}
}

func TestDeliveriesThatAreRefused(t *testing.T) {
	testkit.NeedRoot(t, needsMount)
	wantOutcomes(t, defaultNode(share(t)), map[string]outcome{
		"to the supplier itself": {supplying("task", "nobody", "noop"), "that is this task"},
		"for an unknown owner":   {supplying("app", "leaf-no-such-user", "noop"), "for a container's user write numbers"},
	})
}

func TestSiblingsRestartUsesNoAttemptAndKeepsTheSuppliersSplay(t *testing.T) {
	testkit.NeedRoot(t, needsMount)
	n := serversNode(share(t))
	withSplay := func(splay string) *cluster.Job {
		supplier := supplying("app", "nobody", "restart")
		supplier.config += fmt.Sprintf("splay = %q", splay)
		return n.run(t, replace(t, supplier.hcl(), "attempts = 1", "attempts = 0"))
	}
	late, prompt := withSplay("24h"), withSplay("0s")
	for _, supplied := range []*cluster.Job{late, prompt} {
		wantOutput(t, supplied.Task(t, "app"), "start\n")
		n.renew(t, supplied.Task(t, "task"))
	}
	app := prompt.Task(t, "app")
	wantOutput(t, app, "start\nstart\n")
	app.WaitState(t, "to count the restart", func(s *nomad.TaskState) bool { return s.Restarts == 1 && s.State == "running" })
	equal(t, "the output under a long splay", late.Task(t, "app").Stdout(), "start\n")
}

func TestFilesAreDeliveredWithoutNomadsAgent(t *testing.T) {
	testkit.NeedRoot(t, needsMount)
	c := share(t)
	n := addNode(t, c, cluster.NomadConfig{Plugin: fmt.Sprintf("issuer = \"servers\"\nnomad { address = \"127.0.0.1:%d\" }", cluster.FreePort(t))})
	quiet, signalled := n.run(t, supplying("app", "nobody", "noop").hcl()), n.run(t, supplying("app", "nobody", "signal").hcl())
	warning := signalled.Task(t, "task").WaitEvent(t, "Siblings will get renewed files but cannot be reloaded")
	testkit.Must(t, missing(warning.DisplayMessage, "nomad { address }"))
	for _, supplied := range []*cluster.Job{quiet, signalled} {
		app := supplied.Task(t, "app")
		old := app.Certificate(t)
		n.renew(t, supplied.Task(t, "task"))
		app.WaitNewCertificate(t, old)
	}
	equal(t, "the warnings under noop", len(quiet.Task(t, "task").Events(t, "reload")), 0)
}

func testSuppliersOwnToken(t *testing.T, s secured) {
	testkit.NeedRoot(t, needsMount)
	n := addNode(t, s.Cluster, cluster.NomadConfig{Plugin: s.serversIssuer() + "}"})
	policy := s.WriteFile(t, "policy.hcl", codeBlock(t, siblingsPage, "alloc-lifecycle"))
	command := strings.Fields(replace(t, codeBlock(t, siblingsPage, "nomad acl policy apply"), "policy.hcl", policy))
	s.NomadCLI(t, command[1:]...)
	token := env("CONSUL_HTTP_TOKEN", s.ServiceToken(t, "site").SecretID)
	site := n.run(t, replace(t, pagesGroup(t), `driver = "leaf"`, "driver = \"leaf\"\nidentity { env = true }\n"+token))
	certs, nginx := site.Task(t, "certs"), site.Task(t, "nginx")
	wantOutput(t, nginx, "start\n")
	n.renew(t, certs)
	wantOutput(t, nginx, "start\nhangup\n")
	equal(t, "the warnings", len(certs.Events(t, "reload")), 0)
}
