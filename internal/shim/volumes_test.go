package shim

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/vm"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/volume"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/account"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

// withVolume is a task of a dynamic user that has a volume at /data.
type withVolume struct {
	*task
	source string
	events *[]string
}

func newTaskWithVolume(t *testing.T, source string, uid uint32) withVolume {
	testkit.NeedRoot(t, "to mount")
	k := withVolume{newTask(t, idle), source, new([]string)}
	k.spec.User = account.User{Name: fmt.Sprint("nomad-", uid), UID: uid, GID: uid, NoAccount: true}
	k.spec.DynamicUser, k.spec.MayRunAs = true, []string{"nobody"}
	k.spec.Volumes = []volume.Mount{{Source: source, Destination: "/data"}}
	k.spec.Event = func(message string) { *k.events = append(*k.events, message) }
	return k
}

// newVolume is empty and root's, as Nomad makes a dynamic host volume.
func newVolume(t *testing.T) string {
	testkit.NeedRoot(t, "to mount")
	parent := hostDir(t)
	if vm.Inside() {
		disk, err := os.MkdirTemp(vm.Disk, "")
		testkit.Must(t, err)
		testkit.Must(t, unix.Mount(disk, parent, "", unix.MS_BIND, ""))
		t.Cleanup(func() { testkit.Must(t, unix.Unmount(parent, unix.MNT_DETACH)) })
	}
	dir := filepath.Join(parent, "volume")
	testkit.Must(t, os.Mkdir(dir, 0o700))
	return dir
}

func ownerOf(t *testing.T, path string) string {
	t.Helper()
	var st unix.Stat_t
	testkit.Must(t, unix.Lstat(path, &st))
	return fmt.Sprint(st.Uid, ":", st.Gid)
}

func forEachSandbox(t *testing.T, test func(t *testing.T, k withVolume)) {
	t.Parallel()
	for name, landlock := range map[string]bool{"landlock": true, "none": false} {
		t.Run(name, func(t *testing.T) {
			k := newTaskWithVolume(t, newVolume(t), 80001)
			k.spec.Landlock = landlock
			test(t, k)
		})
	}
}

func TestTwoDynamicUsersBothOwnAVolume(t *testing.T) {
	forEachSandbox(t, func(t *testing.T, k withVolume) {
		testkit.Must(t, os.Mkdir(k.source+"/lost+found", 0o700))
		first := k.start()
		allowed(t, first, "umask 077; mkdir /data/dir && echo one >/data/dir/file", "chmod 750 /data")
		second := newTaskWithVolume(t, k.source, 80002).start()
		allowed(t, second, "test -O /data/dir/file -a -G /data/dir/file", "echo two >>/data/dir/file")
		out, _ := inside(t, first, "cat /data/dir/file")
		equal(t, "the file", out, "one\ntwo")
		denied(t, first, "ls /data/lost+found", "chown 0 /data/dir/file", "chgrp 0 /data/dir/file")
		for _, path := range []string{"", "/dir", "/dir/file"} {
			equal(t, "the owner on the host of ."+path, ownerOf(t, k.source+path), "67000:67000")
		}
		allowed(t, first, "grep ' /data .*nosuid,nodev' /proc/self/mountinfo")
		equal(t, "the events", fmt.Sprint(*k.events), "[]")
	})
}

func TestWhoseVolumeBecomesTheTasks(t *testing.T) {
	t.Parallel()
	const daemon, nobody, disk = 1, 65534, 6
	for name, c := range map[string]struct {
		uid, gid int
		// makes is the owner on the host of the task's new files.
		makes, event string
	}{
		"an owner with no account":           {uid: 4321, gid: 4322, makes: "4321:4322"},
		"the task's own number":              {uid: 80001, gid: 80001, makes: "80001:80001"},
		"an account that the job may run as": {uid: nobody, gid: nobody, makes: "65534:65534"},
		"root's group":                       {uid: 4321, gid: 0, makes: "4321:67000"},
		"a group that is not the owner's":    {uid: nobody, gid: disk, makes: "65534:67000"},
		"another account":                    {uid: daemon, gid: daemon, makes: "80001:80001", event: `may not run as its owner, "daemon"`},
		"root":                               {makes: "80001:80001", event: "it is root's and is not empty"},
	} {
		t.Run(name, func(t *testing.T) {
			k := newTaskWithVolume(t, newVolume(t), 80001)
			writeFile(t, k.source+"/private", "text", 0o600)
			testkit.Must(t, os.Chmod(k.source, 0o777))
			for _, path := range []string{k.source, k.source + "/private"} {
				testkit.Must(t, os.Chown(path, c.uid, c.gid))
			}
			p := k.start()
			allowed(t, p, "touch /data/new")
			equal(t, "the owner of a new file", ownerOf(t, k.source+"/new"), c.makes)
			equal(t, "the volume's owner", ownerOf(t, k.source), fmt.Sprint(c.uid, ":", c.gid))
			if c.event == "" {
				allowed(t, p, "echo more >>/data/private")
				equal(t, "the events", fmt.Sprint(*k.events), "[]")
				return
			}
			denied(t, p, "cat /data/private")
			if len(*k.events) != 1 || !strings.Contains((*k.events)[0], c.event) {
				t.Errorf("the events are %q, want one with %q", *k.events, c.event)
			}
		})
	}
}

func TestNamedUserGetsAVolumeAsItIs(t *testing.T) {
	forEachSandbox(t, func(t *testing.T, k withVolume) {
		k.spec.DynamicUser = false
		denied(t, k.start(), "touch /data/file")
		equal(t, "the volume's owner", ownerOf(t, k.source), "0:0")
	})
}

func TestReadOnlyVolume(t *testing.T) {
	forEachSandbox(t, func(t *testing.T, k withVolume) {
		k.spec.Volumes[0].ReadOnly = true
		reader := k.start()
		equal(t, "the owner of a volume that is only read", ownerOf(t, k.source), "0:0")
		allowed(t, newTaskWithVolume(t, k.source, 80002).start(), "umask 077; echo text >/data/file; cp /bin/true /data/")
		allowed(t, reader, "cat /data/file", "/data/true")
		denied(t, reader, "echo more >>/data/file", "touch /data/new", "rm /data/file", "chmod 644 /data/file")
	})
}

func TestMountsWithinAVolume(t *testing.T) {
	forEachSandbox(t, func(t *testing.T, k withVolume) {
		mountWithFile(t, k.source)
		testkit.Must(t, unix.Mount("", k.source, "", unix.MS_SHARED, ""))
		mountWithFile(t, k.source+"/earlier")
		testkit.Must(t, os.Chmod(k.source+"/earlier", 0o777))
		k.spec.Volumes = []volume.Mount{{Source: k.source, Destination: "/fixed", ReadOnly: true}, {Source: k.source, Destination: "/follows", FollowHost: true}}
		p := k.start()
		mountWithFile(t, k.source+"/later")
		allowed(t, p, "cat /fixed/earlier/file /follows/later/file", "! test -e /fixed/later/file", "touch /follows/earlier/new")
		denied(t, p, "touch /fixed/earlier/other")
	})
}

func TestFileSystemThatCannotMapOwners(t *testing.T) {
	forEachSandbox(t, func(t *testing.T, k withVolume) {
		testkit.Must(t, unix.Mount("ramfs", k.source, "ramfs", 0, "mode=0755"))
		t.Cleanup(func() { testkit.Must(t, unix.Unmount(k.source, unix.MNT_DETACH)) })
		k.requireRefusal(`destination "/data"`, "cannot map owners", "set the task's user")
		equal(t, "the volume's owner", ownerOf(t, k.source), "0:0")

		k.spec.Volumes[0].ReadOnly = true
		k.collectLogs()
		allowed(t, k.start(), "ls /data")
		equal(t, "whether an event says so", strings.Contains(fmt.Sprint(*k.events), "cannot map owners"), true)
	})
}

func TestDestinationIsMadeForTheTaskAlone(t *testing.T) {
	forEachSandbox(t, func(t *testing.T, k withVolume) {
		closed, name := hostDir(t), "leaf-"+k.spec.AllocID
		testkit.Must(t, os.Chmod(closed, 0o700))
		missing := []string{"/" + name + "/a/b", "/etc/" + name, "/usr/share/" + name, "/var/lib/" + name + "/data", closed + "/" + name}
		k.spec.Volumes = nil
		for _, destination := range append(missing, "/mnt") {
			k.spec.Volumes = append(k.spec.Volumes, volume.Mount{Source: k.source, Destination: destination + "/"})
		}
		p := k.start()
		allowed(t, p, "echo text >/mnt/file")
		for _, destination := range missing {
			allowed(t, p, "grep text "+destination+"/file")
			if _, err := os.Lstat(destination); err == nil {
				t.Errorf("%s was made on the host", destination)
			}
		}
		allowed(t, p, "ls /etc /usr/share /proc/self/", "cat /etc/group", "whoami", `touch local/file "$TMPDIR/file" "$HOME/file"`)
		denied(t, p, "touch /other", "touch /etc/other")
		if k.spec.Landlock {
			denied(t, p, "ls /var/lib", "ls /var/log", "ls /")
			hidden(t, p, k.dir)
		}
		if mounts, _ := os.ReadFile("/proc/self/mountinfo"); strings.Contains(string(mounts), k.source) {
			t.Errorf("the host has a mount of the volume:\n%s", mounts)
		}
	})
}

func TestVolumeWithinTheTasksOwnDirectoriesIsUnderEachOfTheirPaths(t *testing.T) {
	forEachSandbox(t, func(t *testing.T, k withVolume) {
		alias := k.withMountsDir(k.base + "/mounts")
		k.spec.Volumes = []volume.Mount{{Source: k.source, Destination: alias + "/local/db/files"}, {Source: k.source, Destination: alias + "/alloc/data/db"}}
		p := k.start()
		allowed(t, p, "echo text >'"+alias+"/local/db/files/file'", "cat local/db/files/file alloc/data/db/file ../alloc/data/db/file", "touch local/db/beside local/other")
		equal(t, "the file's owner", ownerOf(t, k.source+"/file"), "67000:67000")
	})
}

func TestVolumeWithinAVolumeAndAFileAsAVolume(t *testing.T) {
	forEachSandbox(t, func(t *testing.T, k withVolume) {
		inner, file := newVolume(t), filepath.Join(hostDir(t), "app.conf")
		writeFile(t, file, "setting", 0o644)
		testkit.Must(t, os.Chmod(k.source, 0o755))
		testkit.Must(t, os.Mkdir(k.source+"/wal", 0o755))
		k.spec.Volumes = append([]volume.Mount{{Source: inner, Destination: "/data/wal"}, {Source: file, Destination: "/conf/app.conf"}}, k.spec.Volumes...)
		allowed(t, k.start(), "touch /data/wal/segment", "grep setting /conf/app.conf")
		equal(t, "the segment's owner", ownerOf(t, inner+"/segment"), "67000:67000")
	})
}

func TestRefusedStartChangesNoVolume(t *testing.T) {
	forEachSandbox(t, func(t *testing.T, k withVolume) {
		other, links := newVolume(t), hostDir(t)
		testkit.Must(t, os.Symlink("/mnt", links+"/link"))
		testkit.Must(t, os.Symlink("/mnt", k.path("local/link")))
		good := k.spec.Volumes[0]
		for destination, want := range map[string]string{
			"data": "not an absolute path", "": "not an absolute path", "//data/.": "has the same one",
			"/": "cannot cover /", "/proc/x": "cannot cover /", "/dev": "cannot cover /", "/x/" + strings.Repeat("y", 300): "too long",
			links + "/link": "is a symbolic link", links + "/link/x": "is a symbolic link", k.path("local/link/x"): "is a symbolic link",
			k.path("secrets"): "in secrets/", k.path("secrets/tls"): "in secrets/", k.path("local/../secrets"): "in secrets/",
			k.path(""): "would cover", k.base: "would cover", k.path("../alloc"): "would cover", k.path("../alloc/logs/x"): "read-only",
			"/etc/passwd": "is not a directory", "/etc/passwd/x": "is not a directory", "/data/inner": "which lacks /data/inner",
		} {
			k.spec.Volumes = []volume.Mount{good, {Source: other, Destination: destination}}
			k.collectLogs()
			k.requireRefusal("volume_mount with destination", want)
		}
		k.spec.Volumes, k.spec.Unveil = []volume.Mount{{Source: other, Destination: links + "/new"}}, []sandbox.Unveil{{Path: links, Create: true}}
		k.collectLogs()
		k.requireRefusal("the task shares " + links + " with the host")

		k.spec.Volumes, k.spec.Command = []volume.Mount{good}, "/data/program"
		k.collectLogs()
		k.requireRefusal("not found")
		for _, source := range []string{k.source, other} {
			equal(t, "the volume's owner", ownerOf(t, source), "0:0")
			entries, _ := os.ReadDir(source)
			equal(t, "the number of its entries", len(entries), 0)
		}
	})
}

func TestVolumeCannotShowWhatTheSandboxHides(t *testing.T) {
	forEachSandbox(t, func(t *testing.T, k withVolume) {
		token, bound := filepath.Join(hostDir(t), "agent/token"), newVolume(t)
		writeFile(t, token, "secret", 0o644)
		k.spec.Hide = append(k.spec.Hide, token)
		testkit.Must(t, unix.Mount(k.base, bound, "", unix.MS_BIND, ""))
		t.Cleanup(func() { testkit.Must(t, unix.Unmount(bound, unix.MNT_DETACH)) })
		testkit.Must(t, os.MkdirAll(k.base+"/data/alloc/other/web", 0o755))
		for _, source := range []string{"/", k.base + "/data", k.base + "/data/alloc/other/web", k.base + "/state", bound, filepath.Dir(token), token} {
			k.spec.Volumes = []volume.Mount{{Source: source, Destination: "/data", ReadOnly: true}}
			k.collectLogs()
			k.requireRefusal("which no task may see")
		}
	})
}

func TestLinksOnAVolumeOpenNothing(t *testing.T) {
	t.Parallel()
	k := newTaskWithVolume(t, newVolume(t), 80001)
	outside := hostDir(t)
	writeFile(t, outside+"/file", "text", 0o666)
	// The sandbox grants /nix/store by name.
	k.spec.Volumes[0].Destination = "/nix"
	p := k.start()
	allowed(t, p, "ln -s "+outside+" /nix/store", "ln -s "+outside+" /nix/inner")
	if _, code := inside(t, p, "ln "+outside+"/file /nix/hard"); code == 0 {
		t.Error("the task linked a file from outside into its volume")
	}
	testkit.Must(t, p.Destroy())
	k.collectLogs()
	denied(t, k.start(), "cat /nix/store/file", "cat "+outside+"/file")

	inner := newTaskWithVolume(t, k.source+"/inner", 80002)
	inner.requireNodeError("is a symbolic link", "give the volume its real path")
	equal(t, "the owner of the file outside", ownerOf(t, outside+"/file"), "0:0")
}

func TestProgramOnAVolumeIsNotMadeExecutable(t *testing.T) {
	forEachSandbox(t, func(t *testing.T, k withVolume) {
		writeFile(t, k.source+"/private", "#!/bin/sh\n", 0o600)
		testkit.Must(t, os.Chmod(k.source, 0o755))
		k.spec.Volumes[0].Destination, k.spec.Command = k.path("local/data"), "local/data/private"
		k.requireRefusal("may not use program")
		info, err := os.Stat(k.source + "/private")
		testkit.Must(t, err)
		equal(t, "the file's mode", info.Mode(), 0o600)
	})
}

func TestLinkThatTheOperatorMadeToAVolumeIsFollowed(t *testing.T) {
	t.Parallel()
	source := newVolume(t)
	testkit.Must(t, os.Chmod(filepath.Dir(source), 0o755))
	testkit.Must(t, os.Symlink("volume", source+"-link"))
	allowed(t, newTaskWithVolume(t, source+"-link", 80001).start(), "touch /data/file")
	equal(t, "the file's owner", ownerOf(t, source+"/file"), "67000:67000")
}

func TestVolumeThatHangsIsNamed(t *testing.T) {
	t.Parallel()
	k := newTaskWithVolume(t, newVolume(t), 80001)
	testkit.MountHung(t, k.source)
	waiting, err := Fork(k.spec.AllocID, k.spec.AllocDir, k.spec.Task)
	testkit.Must(t, err)
	_, err = waiting.start(bounded(t), k.dir, k.spec, startTimeout/10)
	if err == nil || !strings.Contains(err.Error(), "open the volume for /data: timed out") {
		t.Errorf("got %v, want the step that hung", err)
	}
}

// BenchmarkStartWithVolume shows that the number of files on a volume costs nothing.
func BenchmarkStartWithVolume(b *testing.B) {
	testkit.NeedRoot(b, "to mount")
	for _, files := range []int{10, 1_000_000} {
		source := b.TempDir()
		testkit.Must(b, os.Chown(source, int(account.VolumeOwner), int(account.VolumeOwner)))
		for i := range files {
			testkit.Must(b, unix.Mknod(filepath.Join(source, strconv.Itoa(i)), unix.S_IFREG|0o600, 0))
		}
		unix.Sync()
		b.Run(fmt.Sprint(files, " files"), func(b *testing.B) {
			k := newTask(b, "test -O /data")
			k.spec.DynamicUser, k.spec.Volumes = true, []volume.Mount{{Source: source, Destination: "/data"}}
			for b.Loop() {
				k.collectLogs()
				k.run()
			}
		})
	}
}
