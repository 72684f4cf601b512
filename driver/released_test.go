package driver_test

import (
	"context"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/driver"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/plugin"
)

// This file uses every exported name of the first release as another module could,
// so it imports nothing from internal/. Lines are only ever added to it.

var (
	_ func() bool                       = plugin.LaunchedByNomad
	_ func()                            = plugin.Serve
	_ func(hclog.Logger) *driver.Driver = driver.New

	_ interface {
		Close()
		Destroy(id string, force bool) error
		Events(context.Context) <-chan driver.Event
		Exec(context.Context, string, driver.Session) (driver.Exit, error)
		Fingerprint(context.Context) <-chan driver.Fingerprint
		Inspect(id string) (driver.TaskStatus, error)
		Recover(driver.Handle) error
		Renew(ctx context.Context, allocID, task string) (string, error)
		Signal(id, signal string) error
		Start(context.Context, driver.TaskSpec) (driver.Handle, error)
		Stats(context.Context, string, time.Duration) (<-chan driver.Usage, error)
		Stop(ctx context.Context, id string, timeout time.Duration, signal string) error
		Wait(context.Context, string) (driver.Exit, error)
	} = (*driver.Driver)(nil)

	_ interface {
		error
		Unwrap() error
	} = &driver.RecoverableError{Err: driver.ErrTaskNotFound}

	_ = driver.Handle{TaskID: "", Version: int(1), State: []byte{}}
	_ = driver.TaskStatus{
		ID: "", Name: "", StartedAt: time.Time{}, CompletedAt: time.Time{},
		Exit: &driver.Exit{Code: int(1), Signal: int(1), OOMKilled: true, Err: io.EOF},
	}
	_ = driver.Event{TaskID: "", AllocID: "", TaskName: "", Time: time.Time{}, Message: ""}
	_ = driver.Fingerprint{Healthy: true, Description: "", Flags: map[string]bool{}, Labels: map[string]string{}}
	_ = driver.Usage{
		Time:   time.Time{},
		CPU:    &driver.CPUUsage{Percent: 0.5, UserPercent: 0.5, SystemPercent: 0.5, MHz: 0.5},
		Memory: &driver.MemoryUsage{RSS: uint64(1), Cache: uint64(1), Swap: uint64(1), Usage: uint64(1)},
	}
	_ = driver.Session{Command: []string{}, TTY: true, Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr, Resize: make(chan driver.TerminalSize)}
	_ = driver.TerminalSize{Height: int(1), Width: int(1)}
	_ = driver.TaskSpec{
		ID: "", AllocID: "", Name: "", Group: "", Namespace: "", JobID: "", ParentJobID: "", JobName: "",
		Env: map[string]string{}, User: "", AllocDir: "", StdoutPath: "", StderrPath: "", NetworkNamespace: "", Mounts: []string{}, Devices: []string{},
		Resources: driver.Resources{CPUShares: int64(1), MemoryMB: int64(1), MemoryMaxMB: int64(1), CPUSet: "", CgroupPath: ""},
		DNS:       &driver.DNS{Servers: []string{}, Searches: []string{}, Options: []string{}},
	}
)

// zeroArgument is how another module gets a value of Configure's first type.
func zeroArgument[T any](func(T, float64)) (zero T) { return zero }

func TestReleasedFieldsOfATasksConfig(t *testing.T) {
	c := driver.TaskSpec{}.Config
	c.Service, c.Command, c.Args, c.WorkDir = "web", "app", []string{}, "/"
	c.ChangeMode, c.ChangeSignal, c.RestartSignal, c.RestartTimeout = "signal", syscall.SIGHUP, syscall.SIGTERM, time.Second
	c.DNSNames, c.IPAddresses, c.KeyType, c.KeyPerms, c.Splay = []string{}, []netip.Addr{}, "ec-256", fs.FileMode(0o600), new(time.Minute)
	for _, u := range c.Unveil {
		t.Log(u.Path+"", u.Read && u.Write && u.Execute && u.Create)
	}
	for _, d := range c.Deliver {
		t.Log(d.Task+d.Owner, d.ChangeMode == "noop", d.ChangeSignal == syscall.SIGHUP)
	}
	if c.ChangeScript != nil && c.PKCS12 != nil {
		t.Log(c.ChangeScript.Command+c.PKCS12.Password, c.ChangeScript.Args, c.ChangeScript.Timeout.Seconds())
	}
	if got := c.SplayFor("restart"); got != time.Minute {
		t.Errorf("SplayFor = %s, want the splay that was set", got)
	}
}

func TestReleasedFieldsOfThePluginsConfig(t *testing.T) {
	d := driver.New(hclog.NewNullLogger())
	defer d.Close()
	p := zeroArgument(d.Configure)
	p.Issuer, p.StartTimeout, p.RotationWindow, p.StateDir, p.MetricsAddress = "agent", time.Minute, time.Minute, "/", ""
	p.AllowCommands, p.AllowUsers, p.AllowLowPorts, p.Sandbox, p.UnveilByTask, p.RequireRule = true, []string{}, true, "none", true, true
	p.UnveilPaths = driver.TaskSpec{}.Config.Unveil
	for _, r := range p.Rules {
		t.Log(r.Namespace+r.Job, r.Services, r.DNSNames, r.IPRanges)
	}
	p.Consul.Address, p.Consul.Token, p.Consul.TokenFile = "", "token", ""
	p.Consul.Servers, p.Consul.Transport, p.Consul.Domain, p.Consul.ServerTLS = []string{}, "rpc", "", &p.Consul.TLS
	p.Consul.TLS.CAFile, p.Consul.TLS.CertFile, p.Consul.TLS.KeyFile, p.Consul.TLS.ServerName = "", "", "", "consul"
	p.Nomad.Endpoint, p.Nomad.Rejoin, p.Nomad.ServerServiceName = p.Consul.Endpoint, true, ""
	d.Configure(p, 0)

	if token, err := p.Nomad.CurrentToken(); !p.Nomad.HasToken() || token != "token" || err != nil {
		t.Errorf("CurrentToken = %q, %v", token, err)
	}
	if settings, err := p.Nomad.TLS.ClientConfig(); err != nil || settings.ServerName != "consul" {
		t.Errorf("ClientConfig = %v, %v", settings, err)
	}
}
