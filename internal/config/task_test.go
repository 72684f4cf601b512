package config

import (
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/hashicorp/hcl"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/rlimit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
)

// parse reads HCL as Nomad's agent reads its configuration: blocks become lists
// of maps.
func parse(t testing.TB, text string) map[string]any {
	t.Helper()
	var raw map[string]any
	if err := hcl.Decode(&raw, text); err != nil {
		t.Fatalf("%s: %v", text, err)
	}
	return raw
}

func diff(want, got any) string {
	return cmp.Diff(want, got, cmpopts.EquateComparable(netip.Addr{}, netip.Prefix{}))
}

func wantError(t *testing.T, input string, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("%.200s\n got: %v\nwant: %s", input, err, want)
	}
}

func defaultTask() Task {
	return Task{
		Service: "web", ChangeMode: ChangeNoop, ChangeSignal: syscall.SIGHUP,
		RestartSignal: syscall.SIGTERM, RestartTimeout: 10 * time.Second, KeyType: identity.EC256, KeyPerms: 0o600,
	}
}

func TestTaskValuesAsPeopleTypeThem(t *testing.T) {
	for text, change := range map[string]func(*Task){
		``: func(*Task) {},
		`command = "" args = [] change_mode = "" dns_names = []`: func(*Task) {},
		`key_perms = 640`:                  func(k *Task) { k.KeyPerms = 0o640 },
		`key_perms = "0640"`:               func(k *Task) { k.KeyPerms = 0o640 },
		`key_perms = "0o400"`:              func(k *Task) { k.KeyPerms = 0o400 },
		`key_type = "RSA2048"`:             func(k *Task) { k.KeyType = identity.RSA2048 },
		`splay = 0`:                        func(k *Task) { k.Splay = new(time.Duration(0)) },
		`pkcs12 { password = " a b " }`:    func(k *Task) { k.PKCS12 = &PKCS12{Password: " a b "} },
		`dns_names = "Web.Example.com."`:   func(k *Task) { k.DNSNames = []string{"web.example.com"} },
		`dns_names = ["a.b", " A.B", "c"]`: func(k *Task) { k.DNSNames = []string{"a.b", "c"} },
		`ip_addresses = ["::ffff:10.0.0.5", "10.0.0.5", "[FD00::5]"]`: func(k *Task) {
			k.IPAddresses = []netip.Addr{netip.MustParseAddr("10.0.0.5"), netip.MustParseAddr("fd00::5")}
		},
		`command = "app" change_mode = "Signal" change_signal = "usr2" args = ["-v", "-v", " ", "", 8080, 1.5, true]
		 work_dir = "/srv/" unveil = ["r:/srv/www/", "RWC: /var/x:y", "x:/bin"]`: func(k *Task) {
			k.Command, k.ChangeMode, k.ChangeSignal, k.WorkDir = "app", ChangeSignal, syscall.SIGUSR2, "/srv"
			k.Args = []string{"-v", "-v", " ", "", "8080", "1.5", "true"}
			k.Unveil = []sandbox.Unveil{
				{Path: "/srv/www", Read: true},
				{Path: "/var/x:y", Read: true, Write: true, Create: true},
				{Path: "/bin", Execute: true},
			}
		},
		`command = "app" change_mode = "noop" pids_limit = -1 ulimit {}`: func(k *Task) { k.Command = "app" },
		`command = "app" change_mode = "noop" pids_limit = "100"
		 ulimit { NOFILE = " 4096 : 8192" core = 0 stack = "" }
		 ulimit = { memlock = -1 nproc = "10:Unlimited" }`: func(k *Task) {
			k.Command, k.PidsLimit = "app", 100
			k.Ulimits = []rlimit.Limit{
				{Name: "nofile", Soft: 4096, Hard: 8192}, {Name: "core"},
				{Name: "memlock", Soft: rlimit.Unlimited, Hard: rlimit.Unlimited}, {Name: "nproc", Soft: 10, Hard: rlimit.Unlimited},
			}
		},
		`command = "app" change_mode = "restart" restart_signal = "SIGQUIT" restart_timeout = "1m 30s" splay = "1h"`: func(k *Task) {
			k.Command, k.ChangeMode, k.Splay = "app", ChangeRestart, new(time.Hour)
			k.RestartSignal, k.RestartTimeout = syscall.SIGQUIT, 90*time.Second
		},
		`command = "app" change_mode = "script" change_script { command = "reload" args = "now" }`: func(k *Task) {
			k.Command, k.ChangeMode = "app", ChangeScript
			k.ChangeScript = &Script{Command: "reload", Args: []string{"now"}, Timeout: 30 * time.Second}
		},
		`command = "app" workload_api = true deliver { task = "db" owner = 1 workload_api = "true" }`: func(k *Task) {
			k.Command, k.WorkloadAPI = "app", true
			k.Deliver = []Deliver{{Task: "db", Owner: "1", ChangeMode: ChangeNoop, ChangeSignal: syscall.SIGHUP, WorkloadAPI: true}}
		},
		`splay = "1s"
		 deliver { task = "db" owner = "999:999" change_mode = "signal" change_signal = 10 }
		 deliver { task = "my cache" owner = 1000 change_mode = "noop" }`: func(k *Task) {
			k.Splay = new(time.Second)
			k.Deliver = []Deliver{
				{Task: "db", Owner: "999:999", ChangeMode: ChangeSignal, ChangeSignal: syscall.SIGUSR1},
				{Task: "my cache", Owner: "1000", ChangeMode: ChangeNoop, ChangeSignal: syscall.SIGHUP},
			}
		},
	} {
		want := defaultTask()
		change(&want)
		got, err := DecodeTask(parse(t, `service = "web" `+text))
		if d := diff(want, got); err != nil || d != "" {
			t.Errorf("%s: %v\n%s", text, err, d)
		}
	}
}

func TestTaskErrorsNameTheKeyAndTheFix(t *testing.T) {
	const (
		signalled = `command = "app" change_mode = "signal" `
		scripted  = `command = "app" change_mode = "script" `
		deliver   = `deliver { task = "db" owner = "1" change_mode = "noop" } `
	)
	for text, want := range map[string]string{
		`servce = "web"`:                                                `"servce": unknown key; the keys here are service, command`,
		`command = "app"`:                                               `change_mode: is required; say how`,
		`command = "app" workload_api = false`:                          `change_mode: is required`,
		`workload_api = true`:                                           `workload_api: has no effect without a command; to serve another task`,
		`command = ["app", "-v"]`:                                       `command: write one value`,
		`command = "a\u0000b"`:                                          `command: remove the NUL`,
		`command = "app" change_mode = "hup"`:                           `change_mode: "hup" is not known; write one of ["restart" "signal" "script" "noop"]`,
		`change_mode = "signal"`:                                        `change_mode: has no effect without a command`,
		`ulimit { nofile = 1 }`:                                         `ulimit: has no effect without a command`,
		`pids_limit = 1`:                                                `pids_limit: has no effect without a command`,
		signalled + `ulimit { nofiles = 1 }`:                            `ulimit.nofiles: unknown limit; the limits are as, core,`,
		signalled + `ulimit { nofile = "4k" }`:                          `ulimit.nofile: "4k" is not a limit; write a number`,
		signalled + `ulimit { nofile = "2:1" }`:                         `write the soft one first`,
		signalled + `ulimit { nofile = 1 NOFILE = 2 }`:                  `ulimit.nofile: is set twice`,
		signalled + `ulimit { core = 1 } ulimit { core = 2 }`:           `ulimit.core: is set twice`,
		signalled + `ulimit = "nofile=1"`:                               `ulimit: write it as a block`,
		signalled + `pids_limit = 5000000`:                              `pids_limit: "5000000" is not a number of processes; write one from 1 to 4194304`,
		`args = ["-v"]`:                                                 `args: has no effect without a command`,
		`work_dir = "/srv"`:                                             `work_dir: has no effect without a command`,
		`unveil = ["r:/srv"]`:                                           `unveil: has no effect without a command`,
		`splay = "1s" ` + deliver:                                       `splay: has no effect`,
		signalled + `args = "-c app.conf"`:                              `args: write a list with one entry for each argument`,
		signalled + `args = [["a"]]`:                                    `args: entry 1: write one value`,
		signalled + `work_dir = "local"`:                                `work_dir: "local" is not an absolute path`,
		signalled + `unveil = ["/srv"]`:                                 `unveil: "/srv" is not MODES:/absolute/path`,
		signalled + `unveil = ["ro:/srv"]`:                              `unveil: "ro:/srv" is not MODES`,
		signalled + `unveil = [":/srv"]`:                                `unveil: ":/srv" is not MODES`,
		signalled + `unveil = ["r:srv"]`:                                `unveil: "r:srv" is not MODES`,
		signalled + `change_signal = "stop"`:                            `change_signal: no program can reload on SIGSTOP`,
		signalled + `splay = 30`:                                        `splay: 30 has no unit; write "30s"`,
		signalled + `splay = "1d"`:                                      `splay: "1d" is not a duration`,
		signalled + `splay = "-1s"`:                                     `splay: "-1s" is out of range`,
		signalled + `splay = "25h"`:                                     `splay: "25h" is out of range`,
		signalled + `change_signal = "reload"`:                          `change_signal: "reload" is not a signal`,
		signalled + `change_signal = "kill"`:                            `change_signal: no program can reload on SIGKILL`,
		signalled + `restart_signal = "int"`:                            `restart_signal: has no effect without change_mode = "restart"`,
		signalled + `restart_timeout = "1s"`:                            `restart_timeout: has no effect`,
		signalled + `change_script {}`:                                  `change_script: has no effect without change_mode = "script"`,
		scripted:                                                        `change_script: is required`,
		scripted + `change_script {}`:                                   `change_script.command: is required`,
		scripted + `change_script = "reload"`:                           `change_script: write it as a block`,
		scripted + `change_signal = "hup"`:                              `change_signal: has no effect without change_mode = "signal"`,
		`key_type = "ed25519"`:                                          `key_type: "ed25519" is not known`,
		`key_perms = "0660"`:                                            `key_perms: "0660" is not a mode within 0644`,
		`key_perms = "0044"`:                                            `key_perms: "0044" is not a mode`,
		`pkcs12 {}`:                                                     `pkcs12.password: is required`,
		`pkcs12 { password = "é" }`:                                     `pkcs12.password: use printable ASCII`,
		`pkcs12 {} pkcs12 {}`:                                           `pkcs12: the block appears 2 times`,
		`dns_names = ["*.example.com"]`:                                 `is a wildcard`,
		`dns_names = ["10.0.0.1"]`:                                      `addresses go in ip_addresses`,
		`dns_names = ["127.1"]`:                                         `is not a DNS name`,
		`dns_names = ["web:443"]`:                                       `is not a DNS name`,
		`dns_names = ["a..b"]`:                                          `is not a DNS name`,
		`dns_names = ["\u212a.example"]`:                                `is not a DNS name`, // the Kelvin sign, whose lower case is "k"
		`ip_addresses = ["10.0.0.0/8"]`:                                 `ip_addresses: "10.0.0.0/8" is not an IP address`,
		`ip_addresses = ["fe80::1%eth0"]`:                               `is not an IP address`,
		`ip_addresses = ["0.0.0.0"]`:                                    `is not the address of one host`,
		`ip_addresses = ["224.0.0.1"]`:                                  `is not the address of one host`,
		strings.Replace(deliver, "1", "-1:1", 1):                        `owner: "-1:1" is not user[:group]`,
		deliver + deliver:                                               `deliver block 2: task: "db" is named by an earlier block`,
		deliver + `deliver { task = "x" }`:                              `deliver block 2: owner: is required`,
		`deliver { task = "x" owner = "1" }`:                            `deliver block 1: change_mode: is required`,
		strings.Replace(deliver, "db", "..", 1):                         `task: ".." cannot be a task's name`,
		strings.Replace(deliver, "1", "1:", 1):                          `owner: "1:" is not user[:group]`,
		strings.Replace(deliver, "noop", "script", 1):                   `change_mode: "script" is not known`,
		strings.Replace(deliver, "}", `change_signal = "hup" }`, 1):     `deliver block 1: change_signal: has no effect`,
		scripted + `change_script { command = "reload" timeout = "0" }`: `change_script.timeout: "0" leaves no time`,
		strings.Repeat(deliver, 33):                                     `deliver: 33 entries are more than the limit of 32`,
		`dns_names = [` + strings.Repeat(`"a",`, 101) + `]`:             `dns_names: 101 entries are more than the limit of 100`,
	} {
		_, err := DecodeTask(parse(t, `service = "web" `+text))
		wantError(t, text, err, want)
	}
	for _, name := range []string{".", "alloc", "../db", `a\b`, strings.Repeat("a", 256)} {
		_, err := parseTaskName(name)
		wantError(t, name, err, "cannot be a task's name")
	}
	_, err := DecodeTask(nil)
	wantError(t, "no keys", err, "service: is required")
}

// HCL1 reads 0640 as the number 416, whose digits must not pass for a mode.
func TestUnquotedOctalIsNeverMisread(t *testing.T) {
	for _, mode := range []string{"0400", "0404", "0440", "0444", "0600", "0604", "0640", "0644"} {
		_, err := DecodeTask(parse(t, `service = "web" key_perms = `+mode))
		wantError(t, mode, err, "write one in quotes")
	}
}

func TestParseSignal(t *testing.T) {
	for _, name := range []string{"hup", "HUP", "SIGHUP", "SigHup", " sighup\n", "1"} {
		if got, err := ParseSignal(name); got != syscall.SIGHUP || err != nil {
			t.Errorf("ParseSignal(%q) = %v, %v", name, got, err)
		}
	}
	if got, err := ParseSignal("SIGIOT"); got != syscall.SIGABRT || err != nil {
		t.Errorf("ParseSignal(SIGIOT) = %v, %v", got, err)
	}
	for _, name := range []string{"", "SIG", "0", "-1", "200", "SIGSIGHUP"} {
		_, err := ParseSignal(name)
		wantError(t, name, err, "is not a signal")
	}
}

func TestCheckServiceName(t *testing.T) {
	for _, name := range []string{"web", "Web", "web_v2", "api.v1", "3scale", "_x", "consul", strings.Repeat("a", 128)} {
		if err := CheckServiceName(name); err != nil {
			t.Error(err)
		}
	}
	for _, name := range []string{"", "*", "a b", "a/b", "..", ".a", "-a", "a?b", "a%2fb", "wéb", "a\n", strings.Repeat("a", 129)} {
		wantError(t, name, CheckServiceName(name), "is not a service name")
	}
}
