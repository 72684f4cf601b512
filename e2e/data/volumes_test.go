package data_test

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	nomad "github.com/hashicorp/nomad/api"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/account"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func wantNothingOfRoots(t *testing.T, volume string) {
	t.Helper()
	testkit.Must(t, filepath.WalkDir(volume, func(path string, _ fs.DirEntry, err error) error {
		equal(t, "the owner of "+path, ownerOf(t, path), account.VolumeOwner)
		return err
	}))
}

func TestCoreCanaryAndOldAllocationShareAVolume(t *testing.T) {
	onEachNode(t, func(t *testing.T, n node) {
		old := job{
			script: "umask 077; mkdir /data/db; echo old >/data/db/log",
			group:  "update {\ncanary = 1\n}",
		}.mounting("canary", "/data").start(t, n)
		canary := old.update(t, "umask 077; echo canary >>/data/db/log; echo made >/data/db/new")
		canary.waitReady(t, 1)
		equal(t, "whether the two have one user", old.uid(t) == canary.uid(t), false)

		old.inside(t, "cat /data/db/new >>/data/db/log; echo old >>/data/db/new")
		equal(t, "what the canary reads", canary.inside(t, "cat /data/db/log /data/db/new | xargs"), "old canary made made old")
		equal(t, "the old allocation's restarts", old.WaitRunning(t).Restarts, 0)
		wantNothingOfRoots(t, n.volume("canary"))
	})
}

func TestDynamicHostVolumeIsSharedOnlyByTheJobsThatMountIt(t *testing.T) {
	n := sandboxed(t)
	if !n.Client.Version.AtLeast(1, 10) {
		t.Skip("Nomad has these from 1.10 on")
	}
	created, _, err := n.Nomad.HostVolumes().Create(&nomad.HostVolumeCreateRequest{Volume: &nomad.HostVolume{
		Name: "dynamic", PluginID: "mkdir", NodeID: n.client().Node(t).ID,
		RequestedCapabilities: []*nomad.HostVolumeCapability{{AccessMode: "single-node-multi-writer", AttachmentMode: "file-system"}},
	}}, nil)
	testkit.Must(t, err)
	mounting := func(script string, readOnly bool) job {
		return job{
			script: script,
			group:  "volume \"v\" {\ntype = \"host\"\nsource = \"dynamic\"\naccess_mode = \"single-node-multi-writer\"\nattachment_mode = \"file-system\"\n}",
			task:   fmt.Sprintf("volume_mount {\nvolume = \"v\"\ndestination = \"/var/lib/app\"\nread_only = %t\n}", readOnly),
		}
	}
	mounting("umask 077; echo private >/var/lib/app/file", false).start(t, n)
	reader := mounting("cat /var/lib/app/file", true).start(t, n)
	equal(t, "what another job that mounts it reads", reader.Stdout(), "private\nready\n")
	reader.wantDenied(t, "echo more >>/var/lib/app/file", "touch /var/lib/app/new")

	file := created.Volume.HostPath + "/file"
	for index := range n.Clients {
		job{}.start(t, node{n.Cluster, index}).wantHidden(t, file, file)
	}
	wantNothingOfRoots(t, created.Volume.HostPath)
}

func TestCSIVolume(t *testing.T) {
	n := sandboxed(t)
	// raw_exec mounts nothing, so the plugin is given the host's own path.
	n.Submit(t, n.Parse(t, fmt.Sprintf(`job "csi" {
		group "csi" {
			task "csi" {
				driver = "raw_exec"
				config { command = %q }
				csi_plugin {
					id                     = "directories"
					type                   = "node"
					mount_dir              = "/csi"
					stage_publish_base_dir = "%s/client/csi/node/directories"
				}
			}
		}
	}`, n.Build(t, "e2e/data/csiplugin"), n.client().DataDir)).Constrain(nomad.NewConstraint("${node.unique.name}", "=", n.client().Name)))
	source := n.volume("csi")
	testkit.Must(t, os.MkdirAll(source+"/lost+found", 0o755))
	cluster.Eventually(t, "the CSI plugin to take a volume", func() error {
		if plugin, _, err := n.Nomad.CSIPlugins().Info("directories", nil); err != nil || plugin.NodesHealthy == 0 {
			return fmt.Errorf("it is %+v (%w)", plugin, err)
		}
		_, err := n.Nomad.CSIVolumes().Register(&nomad.CSIVolume{
			ID: "csi", Name: "csi", ExternalID: source, PluginID: "directories",
			RequestedCapabilities: []*nomad.CSIVolumeCapability{{AccessMode: "multi-node-multi-writer", AttachmentMode: "file-system"}},
		}, nil)
		return err
	})

	first := job{
		script: "umask 077; echo kept >/data/file",
		group:  "volume \"v\" {\ntype = \"csi\"\nsource = \"csi\"\naccess_mode = \"multi-node-multi-writer\"\nattachment_mode = \"file-system\"\n}",
		task:   "volume_mount {\nvolume = \"v\"\ndestination = \"/data\"\n}",
	}.start(t, n)
	second := first.update(t, "echo more >>/data/file; cat /data/file")
	second.waitReady(t, 1)
	equal(t, "the output", second.Stdout(), "kept\nmore\nready\n")
	equal(t, "the file's owner", ownerOf(t, source+"/file"), account.VolumeOwner)
	second.job.Stop(t)
}

func TestVolumeInASystemJobBesideASibling(t *testing.T) {
	onEachNode(t, func(t *testing.T, n node) {
		v := job{
			kind: "system", script: `echo one >"$NOMAD_TASK_DIR/data/file"; cat local/data/file`,
			config: "deliver {\ntask = \"sibling\"\nowner = \"root\"\nchange_mode = \"noop\"\n}",
			task:   "lifecycle {\nhook = \"prestart\"\nsidecar = true\n}",
			group:  "task \"sibling\" {\ndriver = \"raw_exec\"\nconfig {\ncommand = \"/bin/sh\"\nargs = [\"-c\", \"head -n 1 secrets/tls/cert.pem; exec sleep 1000\"]\n}\n}",
		}.mounting("system", "${NOMAD_TASK_DIR}/data").start(t, n)
		equal(t, "the output", v.Stdout(), "one\nready\n")
		v.job.Task(t, "sibling").WaitLog(t, "BEGIN CERTIFICATE", 1)
		equal(t, "the file's owner", ownerOf(t, n.volume("system")+"/file"), account.VolumeOwner)
	})
}

func TestBadInputGetsOneEventAndChangesNoVolume(t *testing.T) {
	n := sandboxed(t)
	good := job{script: "touch /data/file"}.mounting("refused", "/data")
	with := func(config string) job {
		j := good
		j.config = config
		return j
	}
	for name, c := range map[string]struct {
		job
		key, fix string
	}{
		"relative":          {good.mounting("refused", "local/data"), `volume_mount with destination "local/data"`, "start it with"},
		"doubled":           {good.mounting("links", "/data/"), `destination "/data/"`, "give each its own"},
		"behind a link":     {good.mounting("refused", "/var/run/data"), "/var/run is a symbolic link", "write a path"},
		"over secrets":      {good.mounting("refused", "${NOMAD_SECRETS_DIR}"), "it is in secrets/", "choose another"},
		"above the agent's": {with(`ulimit { nofile = "-1" }`), "ulimit.nofile", "LimitNOFILE"},
		"unknown limit":     {with(`ulimit { files = "10" }`), "ulimit.files: unknown limit", "nofile"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c.wantRefusal(t, n, c.key, c.fix)
			entries, err := os.ReadDir(n.volume("refused"))
			equal(t, "the volume's entries and owner", fmt.Sprint(entries, err, ownerOf(t, n.volume("refused"))), "[] <nil> 0")
		})
	}
}

func TestVolumeThatIsRootsIsMountedAsItIsWithAnEvent(t *testing.T) {
	n := sandboxed(t)
	testkit.Must(t, os.WriteFile(n.volume("links")+"/private", nil, 0o600))
	v := job{script: "ls /data"}.mounting("links", "/data").start(t, n)
	v.WaitEvent(t, "The volume at /data keeps its owners, since it is root's and is not empty")
	v.wantDenied(t, "cat /data/private", "touch /data/new")

	// The event's own fix.
	for _, path := range []string{n.volume("links"), n.volume("links") + "/private"} {
		testkit.Must(t, os.Chown(path, int(account.VolumeOwner), int(account.VolumeOwner)))
	}
	outside := n.WriteFile(t, "outside-a-volume/file", "text")
	v = v.update(t, fmt.Sprintf("cat /data/private; ln -s %s /data/file; ln -s %s /data/dir; ! ln %[1]s /data/hard", outside, filepath.Dir(outside)))
	v.waitReady(t, 1)
	v = v.update(t, "")
	v.waitReady(t, 1)
	v.wantHidden(t, outside, "/data/file")
	v.wantHidden(t, outside, "/data/dir/file")
	equal(t, "the owner of the file outside", ownerOf(t, outside), 0)
	wantNothingOfRoots(t, n.volume("links"))
}

func TestTaskWithAVolumeLeavesNothingOnTheHost(t *testing.T) {
	onEachNode(t, func(t *testing.T, n node) {
		destinations := []string{"/leaf-e2e-volume", "/var/lib/leaf-e2e-volume"}
		v := job{script: "touch /leaf-e2e-volume/a/file; ls /var/lib/leaf-e2e-volume/file", config: "pids_limit = 50"}.
			mounting("leftovers", destinations[0]+"/a").mounting("leftovers", destinations[1]).start(t, n)
		v.job.Stop(t)
		v.Collect(t)
		cluster.Until(t, "Nomad to collect the allocation", func() bool {
			mounts, _ := os.ReadFile("/proc/self/mountinfo")
			_, err := os.Stat(v.AllocDir)
			return err != nil && !strings.Contains(string(mounts), v.AllocID) && !strings.Contains(string(mounts), n.volume("leftovers"))
		})
		for _, path := range append(destinations, "/sys/fs/cgroup/pids/nomad/"+v.AllocID+".web") {
			if _, err := os.Lstat(path); err == nil {
				t.Errorf("%s is left", path)
			}
		}
	})
}
