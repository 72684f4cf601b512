package shim

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/vm"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/volume"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/account"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func allowed(t *testing.T, p *Process, scripts ...string) {
	t.Helper()
	for _, script := range scripts {
		if out, code := inside(t, p, script); code != 0 {
			t.Errorf("%s: failed with %d: %s", script, code, out)
		}
	}
}

// denied wants the kernel to refuse each script. A missing file is no refusal.
func denied(t *testing.T, p *Process, scripts ...string) {
	t.Helper()
	for _, script := range scripts {
		if out, code := inside(t, p, script); code == 0 || !testkit.IsRefusal(out) {
			t.Errorf("%s: ended with %d, want it denied: %s", script, code, out)
		}
	}
}

// hidden wants the task to get nothing from files or directories that hold something on the host.
func hidden(t *testing.T, p *Process, paths ...string) {
	t.Helper()
	for _, path := range paths {
		if out, _ := inside(t, p, testkit.Peek(t, path, path)); out != "looked" {
			t.Errorf("the task reads %s: %q", path, out)
		}
	}
}

// forEachUser runs a test as an ordinary user and, where we can, as root, whom
// file modes do not stop.
func forEachUser(t *testing.T, script string, test func(t *testing.T, k *task)) {
	t.Parallel()
	t.Run("user", func(t *testing.T) { test(t, newTask(t, script)) })
	if os.Geteuid() == 0 {
		t.Run("root", func(t *testing.T) {
			k := newTask(t, script)
			k.spec.User = account.User{Name: "root"}
			test(t, k)
		})
	}
}

// hostDir makes a directory that every user may write, outside the task's private /tmp.
func hostDir(t *testing.T) string {
	t.Helper()
	dir, err := os.MkdirTemp("/var/tmp", "leaf-shim-")
	testkit.Must(t, err)
	t.Cleanup(func() { testkit.Must(t, os.RemoveAll(dir)) })
	testkit.Must(t, os.Chmod(dir, 0o777))
	return dir
}

func TestTaskHasNoPrivileges(t *testing.T) {
	forEachUser(t, idle, func(t *testing.T, k *task) {
		k.spec.Landlock = false
		k.spec.User.Groups = []uint32{k.spec.User.GID, 4242}
		p := k.start()
		out, _ := inside(t, p, `id -u; grep -E '^(Cap(Inh|Prm|Eff|Amb)|NoNewPrivs)' /proc/self/status | cut -f2`)
		equal(t, "user and privileges", out, fmt.Sprint(k.spec.User.UID, "\n", strings.Repeat("0000000000000000\n", 4), "1"))
		if os.Geteuid() == 0 {
			allowed(t, p, `grep -E '^CapBnd:.0+$' /proc/self/status`, `id -G | grep -w 4242`)
		}
	})
}

func TestTaskUsesItsOwnFilesAndReadsTheSystems(t *testing.T) {
	forEachUser(t, `echo reopened >/dev/stdout; echo ready; `+idle, func(t *testing.T, k *task) {
		p := k.startReady()
		k.stdout.await(t, "reopened", 1)
		allowed(t, p,
			`for d in . local secrets "$TMPDIR" "$HOME" "$SHARED" "$SHARED/data" /dev/shm; do echo a >"$d/$TEST_TASK" && echo b >"$d/$TEST_TASK" && rm "$d/$TEST_TASK" || exit 1; done`,
			`cd "$SHARED/data" && mkdir d && ln -s d l && mkfifo p && mv d e && rmdir e`,
			`printf '#!/bin/sh\n' >local/x && chmod +x local/x && local/x`,
			`cat /etc/passwd /etc/resolv.conf /proc/meminfo /sys/devices/system/cpu/online && ls "$SHARED/logs"`,
			`head -c1 /dev/urandom /dev/zero >/dev/null`)
	})
}

func TestTaskReachesNothingElse(t *testing.T) {
	forEachUser(t, idle, func(t *testing.T, k *task) {
		open := hostDir(t)
		writeFile(t, open+"/file", "secret", 0o666)
		other := newTaskIn(t, k.base, idle)
		other.spec.User = k.spec.User
		neighbour := other.start()
		sibling := filepath.Join(k.spec.AllocDir, "db/secrets/key.pem")
		for _, path := range []string{other.path("secrets/key.pem"), sibling, k.base + "/data/client/state.db"} {
			writeFile(t, path, "secret", 0o666)
		}
		other.awaitSleepers(1)
		k.spec.Hide = append(k.spec.Hide, "/etc/group")
		p := k.start()

		hidden(t, p, open+"/file", other.path("secrets/key.pem"), sibling, k.base+"/data/client/state.db", k.dir+"/token", "/etc/group",
			fmt.Sprintf("/proc/%d/environ", os.Getpid()), fmt.Sprintf("/proc/%d/root%s/file", os.Getpid(), open))
		out, _ := inside(t, p, testkit.Peek(t, sibling, "../db/secrets/key.pem"))
		equal(t, "what a relative path shows of a sibling's key", out, "looked")
		if os.Geteuid() == 0 { // nobody else can show that these hold anything
			hidden(t, p, fmt.Sprintf("/proc/%d/environ", p.Ref().PID))
			if _, err := os.Stat("/etc/shadow"); err == nil || !vm.Inside() { // a foreign guest has none
				hidden(t, p, "/etc/shadow")
			}
		}
		for _, pid := range other.processes() {
			if pid != neighbour.Ref().PID {
				hidden(t, p, fmt.Sprintf("/proc/%d/environ", pid), fmt.Sprintf("/proc/%d/cwd/secrets", pid))
			}
			if sandbox.LandlockABI() >= 6 {
				denied(t, p, fmt.Sprint("kill -0 ", pid))
			}
		}
		denied(t, p, "touch "+open+"/new", "echo x >>"+open+"/file", "ls "+open)

		inside(t, p, "touch '"+k.dir+"/exit.json'")
		if _, err := os.Stat(k.dir + "/exit.json"); err == nil {
			t.Error("the task wrote its own result")
		}
		// The same request from outside the sandbox shows that it is well made.
		socket := other.dir + "/shim.sock"
		_, code := inside(t, p, `"$SELF" probe stop-shim '`+socket+"'")
		equal(t, "the exit code of a request to another task's shim", code, 1)
		allowed(t, neighbour, "true")
		testkit.Must(t, probe("stop-shim", []string{socket}))
		waitExit(t, neighbour)
	})
}

func TestRootClientHidesProcessesTokensAndTemporaryFiles(t *testing.T) {
	testkit.NeedRoot(t, "to confine a task")
	forEachUser(t, idle, func(t *testing.T, k *task) {
		writeFile(t, k.path("private/vault_token"), "secret", 0o666)
		p := k.start()
		hidden(t, p, fmt.Sprintf("/proc/%d/cmdline", os.Getpid()), k.path("private/vault_token"))
		allowed(t, p, `touch /tmp/$TEST_TASK /dev/shm/$TEST_TASK`)
		for _, dir := range []string{"/tmp/", "/dev/shm/"} {
			if os.Remove(dir+k.spec.AllocID) == nil {
				t.Errorf("the task wrote to the host's %s", dir)
			}
		}
	})
}

func TestGuestAgentsConfigurationIsHidden(t *testing.T) {
	needGuest(t)
	files := []string{"/etc/nomad.d/nomad.hcl", "/etc/consul.d/consul.hcl", "/etc/default/consul", "/etc/systemd/system/nomad.service"}
	for _, path := range append(files, "/etc/consul.d/ca.pem") {
		writeFile(t, path, "secret", 0o644)
	}
	forEachUser(t, idle, func(t *testing.T, k *task) {
		k.spec.Unveil = append(k.spec.Unveil, sandbox.Unveil{Path: "/etc/consul.d/ca.pem", Read: true})
		p := k.start()
		hidden(t, p, files...)
		allowed(t, p, "grep secret /etc/consul.d/ca.pem")
	})
}

func TestTaskCannotPlantLinksAmongTheLogs(t *testing.T) {
	forEachUser(t, idle, func(t *testing.T, k *task) {
		writeFile(t, filepath.Join(k.spec.AllocDir, "alloc/logs/web.stdout.0"), "line", 0o666)
		p := k.start()
		denied(t, p, `ln -s /etc/passwd "$SHARED/logs/web.stdout.1"`, `cd "$SHARED" && mv logs old`,
			`ln -s /etc/passwd local/link && mv local/link "$SHARED/logs/"`, `mv "$SHARED" "$SHARED.old"`)
		if os.Geteuid() == 0 {
			denied(t, p, `touch "$SHARED/logs/new"`, `echo x >>"$SHARED/logs/web.stdout.0"`, `rm "$SHARED/logs/web.stdout.0"`)
		}
	})
}

func TestLogsAreReadOnlyWithoutLandlockToo(t *testing.T) {
	testkit.NeedRoot(t, "to confine a task")
	forEachUser(t, idle, func(t *testing.T, k *task) {
		k.spec.Landlock = false
		p := k.start()
		denied(t, p, `touch "$SHARED/logs/new"`, `cd "$SHARED" && mv logs old`)
		allowed(t, p, `touch "$SHARED/new" `+hostDir(t)+"/new")
	})
}

func TestUnveilOpensWhatItSaysAndNoMore(t *testing.T) {
	forEachUser(t, idle, func(t *testing.T, k *task) {
		bases := []string{hostDir(t), k.base} // the second lies under /tmp
		for _, base := range bases {
			for _, name := range []string{"r", "r/rwc", "rx", "closed"} {
				writeFile(t, filepath.Join(base, name, "file"), "#!/bin/sh\n", 0o777)
				testkit.Must(t, os.Chmod(filepath.Join(base, name), 0o777))
			}
			k.spec.Unveil = append(k.spec.Unveil,
				sandbox.Unveil{Path: base + "/r/rwc", Read: true, Write: true, Create: true},
				sandbox.Unveil{Path: base + "/r", Read: true},
				sandbox.Unveil{Path: base + "/rx", Read: true, Execute: true},
				sandbox.Unveil{Path: base + "/absent", Read: true})
		}
		p := k.start()
		for _, base := range bases {
			in := func(script string) string { return "cd '" + base + "' || exit 127; " + script }
			allowed(t, p, in("cat r/file"), in("rx/file"), in("echo x >r/rwc/new"))
			denied(t, p, in("r/file"), in("echo x >>r/file"), in("touch rx/new"), in("r/rwc/file"))
			hidden(t, p, base+"/closed/file")
		}
	})
}

func TestLinksThatTheOperatorMadeAreFollowed(t *testing.T) {
	forEachUser(t, idle, func(t *testing.T, k *task) {
		links := hostDir(t)
		writeFile(t, k.base+"/release-2/file", "text", 0o644)
		testkit.Must(t, os.Symlink(k.base+"/release-2", links+"/current"))
		testkit.Must(t, os.Symlink(k.base+"/data", links+"/data"))
		k.spec.Unveil = []sandbox.Unveil{{Path: links + "/current", Read: true}}
		k.spec.AllocDir = filepath.Join(links, "data/alloc", k.spec.AllocID)
		allowed(t, k.start(), "cat "+links+"/current/file", "touch "+k.path("local/a")+" "+k.spec.AllocDir+"/alloc/a")
	})
}

func TestLinksThatATaskLeftDoNotWidenItsNextStart(t *testing.T) {
	forEachUser(t, idle, func(t *testing.T, k *task) {
		outside := hostDir(t)
		writeFile(t, outside+"/file", "secret", 0o666)
		for _, dir := range []string{"local", "secrets", "private", "tmp", "../alloc/data"} {
			testkit.Must(t, os.Remove(k.path(dir)))
			testkit.Must(t, os.Symlink(outside, k.path(dir)))
		}
		k.spec.Unveil = append(k.spec.Unveil, sandbox.Unveil{Path: k.path("local"), Read: true})
		p := k.start()
		denied(t, p, "cat "+outside+"/file", "cat local/file", `cat "$SHARED/data/file"`, "touch secrets/new")
		testkit.Must(t, p.Destroy())

		volume := hostDir(t)
		testkit.Must(t, os.Symlink(outside, volume+"/bin"))
		k.spec.Unveil = []sandbox.Unveil{{Path: volume + "/bin", Read: true}, {Path: volume, Read: true, Write: true, Create: true}}
		k.requireRefusal(volume+"/bin", "symbolic link")
	})
}

func TestBlockedProgramNamesTheFix(t *testing.T) {
	t.Parallel()
	k := newTask(t, "")
	host := hostDir(t)
	writeFile(t, host+"/tool", "#!/bin/sh\n", 0o755)
	writeFile(t, host+"/plain", "#!/bin/sh\n", 0o644)
	writeFile(t, k.base+"/bin/tool", "#!/bin/sh\n", 0o755)
	writeFile(t, k.path("local/borrows"), "#!"+host+"/tool\n", 0o755)
	writeFile(t, k.path("local/orphan"), "#!/no/such/shell\n", 0o755)
	writeFile(t, k.path("local/windows"), "#!/bin/sh\r\n", 0o755)
	writeFile(t, k.path("local/text"), "echo\n", 0o755)
	for command, want := range map[string][]string{
		host + "/tool":       {"unveil_paths", `"rx:` + host + `"`},
		k.base + "/bin/tool": {"unveil_paths", `"rx:` + k.base + `/bin"`},
		"borrows":            {"interpreter", `"rx:` + host + `"`},
		host + "/plain":      {"execute permission", `user "tester"`},
		"/no/such/program":   {"not found", "command"},
		"no-such-program":    {"not found", "PATH"},
		"local/orphan":       {"interpreter"},
		"windows":            {"line endings"},
		"text":               {"#!"},
	} {
		k.spec.Command = command
		k.requireRefusal(want...)
	}
	k.spec.Command, k.spec.WorkDir = "true", "/no/such/dir"
	k.requireRefusal("work_dir", "/no/such/dir")
}

// Each directory is closed to the task, by its mode or by the sandbox.
func TestErrorsDoNotTellWhatExistsOutOfTheTasksSight(t *testing.T) {
	testkit.NeedRoot(t, "to confine a task")
	forEachUser(t, "", func(t *testing.T, k *task) {
		barred := hostDir(t)
		testkit.Must(t, os.Chown(barred, 4242, 4242))
		testkit.Must(t, os.Chmod(barred, 0o700))
		covered := k.base + "/covered"
		for _, dir := range []string{barred, covered} {
			writeFile(t, dir+"/present/tool", "#!/bin/sh\n", 0o755)
		}
		testkit.Must(t, os.Symlink(barred, k.path("local/link")))
		usual := k.spec
		for _, c := range []struct {
			dir      string
			landlock bool
		}{{barred, true}, {barred, false}, {"local/link", true}, {covered, true}, {"/proc/self/root" + covered, true}} {
			if k.spec.User.UID == 0 && c.dir != covered && !strings.HasPrefix(c.dir, "/proc/") {
				continue // modes do not stop root's start
			}
			for key, use := range map[string]func(dir string){
				"command":  func(dir string) { k.spec.Command = dir + "/tool" },
				"work_dir": func(dir string) { k.spec.WorkDir = dir },
				"PATH":     func(dir string) { k.spec.Command, k.spec.Env = "tool", map[string]string{"PATH": dir} },
				"#!": func(dir string) {
					k.spec.Command = "script"
					writeFile(t, k.path("local/script"), "#!"+dir+"/tool\n", 0o755)
				},
			} {
				errorFor := func(name string) string {
					k.spec = usual
					k.spec.Landlock = c.landlock
					use(c.dir + "/" + name)
					return strings.ReplaceAll(k.failToStart().Error(), name, "NAME")
				}
				equal(t, key+": the error for a path that exists", errorFor("present"), errorFor("nothing"))
			}
		}
	})
}

func TestOwnProgramIsMadeExecutableButNoOtherFile(t *testing.T) {
	t.Parallel()
	k := newTask(t, "")
	outside := k.base + "/outside"
	writeFile(t, outside, "#!/bin/sh\n", 0o600)
	testkit.Must(t, os.Symlink(outside, k.path("local/soft")))
	testkit.Must(t, os.Link(outside, k.path("local/hard")))
	k.spec.Landlock = false
	for _, k.spec.Command = range []string{"soft", "hard"} {
		k.requireRefusal("execute permission")
	}
	k.collectLogs()
	writeFile(t, k.path("local/run.sh"), "#!/bin/sh\necho ran\n", 0o644)
	k.spec.Command = "local/run.sh"
	equal(t, "output", k.run(), "ran\n")
}

func TestNetworkNamespaceDNSAndLowPorts(t *testing.T) {
	testkit.NeedRoot(t, "to confine a task")
	forEachUser(t, idle, func(t *testing.T, k *task) {
		holder := exec.CommandContext(t.Context(), "sleep", "1000")
		holder.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
		testkit.Must(t, holder.Start())
		t.Cleanup(func() { _ = holder.Wait() })
		k.spec.NetworkNamespace = "/proc/" + strconv.Itoa(holder.Process.Pid) + "/ns/net"
		namespace, err := os.Readlink(k.spec.NetworkNamespace)
		testkit.Must(t, err)
		hostConf, err := os.ReadFile("/etc/resolv.conf")
		testkit.Must(t, err)
		k.spec.DNS = &sandbox.DNS{Servers: []string{"127.0.0.9"}, Searches: []string{"example.test"}, Options: []string{"ndots:2"}}

		p := k.start()
		out, _ := inside(t, p, "readlink /proc/self/ns/net; cat /etc/resolv.conf")
		equal(t, "network and resolver", out, namespace+"\nnameserver 127.0.0.9\nsearch example.test\noptions ndots:2")
		after, err := os.ReadFile("/etc/resolv.conf")
		testkit.Must(t, err)
		equal(t, "the host's resolv.conf", string(after), string(hostConf))
		denied(t, p, `"$SELF" probe listen :443`, "echo x >>/etc/resolv.conf")
		testkit.Must(t, p.Destroy())

		k.spec.LowPorts, k.spec.Landlock = true, false
		p = k.start()
		allowed(t, p, "grep 127.0.0.9 /etc/resolv.conf")
		testkit.Must(t, p.Destroy())

		k.spec.Landlock = true
		allowed(t, k.start(), `"$SELF" probe listen :443`, `grep -E '^CapEff:.0+400$' /proc/self/status`)
	})
}

func TestWhatNeedsRootIsRefusedWithout(t *testing.T) {
	if os.Geteuid() == 0 {
		t.Skip("runs within TestSuitePassesWithoutRoot")
	}
	t.Parallel()
	for want, change := range map[string]func(*Spec){
		"as user": func(s *Spec) { s.User.UID++ },
		"bridge":  func(s *Spec) { s.NetworkNamespace = "/proc/self/ns/net" },
		"dns":     func(s *Spec) { s.DNS = &sandbox.DNS{} },
		"volume_mount needs a Nomad client that runs as root": func(s *Spec) { s.Volumes = []volume.Mount{{Source: "/mnt", Destination: "/mnt"}} },
		"pids_limit needs": func(s *Spec) { s.Resources.Pids = 10 },
	} {
		k := newTask(t, "")
		change(&k.spec)
		k.requireRefusal(want)
	}
	k := newTask(t, "")
	k.spec.LowPorts = true
	k.requireNodeError("allow_low_ports")
}

// As after a reboot: Nomad's mount point is there, and nothing is mounted on it.
func TestTaskGetsItsDirectoriesWhereNomadSaysTheyAre(t *testing.T) {
	testkit.NeedRoot(t, "to confine a task")
	forEachUser(t, idle, func(t *testing.T, k *task) {
		name := k.spec.AllocID + "-web"
		point, forged := filepath.Join(k.base, "mounts", name), filepath.Join(hostDir(t), name)
		for _, dir := range []string{point, forged, k.path("alloc")} {
			testkit.Must(t, os.MkdirAll(dir, 0o755))
		}
		writeFile(t, k.path("secrets/key.pem"), "key", 0o644)
		k.spec.Env["NOMAD_TASK_DIR"] = point + "/local"
		p := k.start()
		allowed(t, p, `cd "$NOMAD_TASK_DIR/.." && grep key secrets/key.pem && touch alloc/new && ls "$SHARED/new"`)
		denied(t, p, `ln -s / "$NOMAD_TASK_DIR/../alloc/logs/link"`)
		testkit.Must(t, p.Destroy())

		k.spec.Env["NOMAD_TASK_DIR"] = forged + "/local"
		allowed(t, k.start(), `test -d `+forged+` && test ! -e "$NOMAD_TASK_DIR"`)
	})
}

// The base lies under /tmp, which the task's own covers, so the unveiled path is mounted anew.
func TestHiddenPathsStayHiddenInAnUnveiledPathBeneathACover(t *testing.T) {
	testkit.NeedRoot(t, "to confine a task")
	forEachUser(t, idle, func(t *testing.T, k *task) {
		secrets := []string{"/token", "/conf/key.pem", "/conf/tls/key.pem", "/data/alloc/other/web/secrets/key.pem"}
		for _, name := range append(secrets, "/open", "/conf/tls/ca.pem") {
			writeFile(t, k.base+name, "text", 0o644)
		}
		testkit.Must(t, os.Chmod(k.base+"/data", 0o755))
		link := k.base + "-link"
		testkit.Must(t, os.Symlink(k.base, link))
		t.Cleanup(func() { testkit.Must(t, os.Remove(link)) })
		k.spec.Hide = append(k.spec.Hide, k.base+"/token", k.base+"/conf", k.base+"/conf/tls/key.pem")
		k.spec.Unveil = append(k.spec.Unveil, sandbox.Unveil{Path: link, Read: true, Write: true, Create: true})
		k.unveil(k.base + "/conf/tls")
		p := k.start()
		for _, name := range secrets {
			hidden(t, p, k.base+name, link+name)
		}
		hidden(t, p, k.dir+"/token")
		allowed(t, p, "cat '"+k.base+"/open' '"+link+"/open' '"+k.base+"/conf/tls/ca.pem'", `touch local/new "$SHARED/new"`)
		denied(t, p, `touch "$SHARED/logs/new"`)
	})
}

func TestGuestPasswordsAndHostKeysAreHiddenFromRoot(t *testing.T) {
	needGuest(t)
	files := []string{"/etc/shadow", "/etc/gshadow", "/etc/ssh/ssh_host_key", "/etc/ssl/private/key.pem", "/etc/pki/tls/private/key.pem"}
	for _, path := range files {
		writeFile(t, path, "secret", 0o600)
	}
	k := newTask(t, idle)
	k.spec.User = account.User{Name: "root"}
	hidden(t, k.start(), files...)
}

func TestWhatATaskLacksWithoutRoot(t *testing.T) {
	if os.Geteuid() == 0 {
		t.Skip("runs within TestSuitePassesWithoutRoot")
	}
	t.Parallel()
	k := newTask(t, idle)
	p := k.start()
	denied(t, p, "touch /tmp/$TEST_TASK", `ln -s / "$SHARED/link"`, `mkdir "$SHARED/dir"; rmdir "$SHARED/dir"`)
	allowed(t, p, `test -d "$SHARED/dir"`, `touch "$SHARED/logs/new" /dev/shm/$TEST_TASK`, fmt.Sprintf("grep -q . /proc/%d/cmdline", os.Getpid()))
	testkit.Must(t, os.Remove("/dev/shm/"+k.spec.AllocID))
}

func TestWithoutLandlockHomeIsTheUsersIfItExists(t *testing.T) {
	t.Parallel()
	home := hostDir(t)
	for _, c := range []struct {
		landlock, wantHome bool
		home               string
	}{{false, true, home}, {false, false, home + "/absent"}, {true, false, home}} {
		k := newTask(t, `printf %s "$HOME"`)
		k.spec.Landlock, k.spec.User.Home = c.landlock, c.home
		equal(t, fmt.Sprintf("HOME for %+v", c), k.run(), map[bool]string{true: home, false: k.path("")}[c.wantHome])
	}
}

func TestSandboxLeavesSocketsUnderRunOpen(t *testing.T) {
	testkit.NeedRoot(t, "to write under /run")
	t.Parallel()
	dir, err := os.MkdirTemp("/run", "leaf-shim-")
	testkit.Must(t, err)
	t.Cleanup(func() { testkit.Must(t, os.RemoveAll(dir)) })
	listener, err := net.Listen("unix", dir+"/socket")
	testkit.Must(t, err)
	defer listener.Close()
	testkit.Must(t, errors.Join(os.Chmod(dir, 0o755), os.Chmod(dir+"/socket", 0o666)))
	p := newTask(t, idle).start()
	allowed(t, p, `"$SELF" probe connect `+dir+"/socket")
	denied(t, p, "ls "+dir)
}
