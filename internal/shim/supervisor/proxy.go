package supervisor

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/address"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/proc"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/protocol"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim/sandbox"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/jsonsock"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

const (
	// closeAfter is how long callers may queue for a proxy that is not there.
	closeAfter = 5 * time.Second
	// The task fails when its proxy has died maxDeaths times within deathWindow.
	maxDeaths   = 7
	deathWindow = 2 * time.Minute
	// sendTimeout runs out only for a proxy that has stopped reading.
	sendTimeout = time.Second
	// defaultMemoryMB is Nomad's.
	defaultMemoryMB = 300
)

var errNoProxy = errors.New("the proxy has died, and is being started again")

// phase is how far a proxy's stop has come. It is 0 until that begins.
type phase int

const (
	// upstreamsOnly lasts from the stop signal until the program has exited.
	upstreamsOnly phase = iota + 1
	draining
)

// proxy keeps the task's proxy process running. The zero value is a task without one.
type proxy struct {
	listeners

	argv, env   []string
	dirs        taskfs.PathFDs
	settings    protocol.ProxyMessage
	memoryFiles []*os.File
	config      protocol.ProxyConfig
	phase       phase

	// pid is 0, and link nil, between a death and the next start.
	pid  int
	link *jsonsock.Conn
	// ready delivers once, when a new process has answered or cannot.
	ready chan error

	deaths                   []time.Time
	restartTimer, closeTimer <-chan time.Time
	// closed means that closeTimer has run out.
	closed bool
	// failure is set once the proxy has died too often.
	failure string
}

// startProxy returns once the proxy serves its first snapshot.
func startProxy(l protocol.Launch) (p proxy, err error) {
	if p.sandbox, err = sandbox.NewProxy(l.Config); err != nil {
		return p, err
	}
	p.allocation, p.open = address.Allocation{Dir: l.AllocDir, Task: l.Task}, map[protocol.Listener]*listener{}
	p.owner, p.config = taskfs.Owner{UID: int(l.User.UID), GID: int(l.User.GID)}, *l.Proxy
	for _, name := range []string{l.Task, "alloc"} {
		if _, err := p.dirs.Open(l.AllocDir+"/"+name, unix.O_DIRECTORY|unix.O_NOFOLLOW); err != nil {
			return p, err
		}
	}
	limit := cmp.Or(max(l.Resources.MemoryMB, l.Resources.MemoryMaxMB), defaultMemoryMB) << 20
	if p.settings = (protocol.ProxyMessage{Operation: protocol.ProxyStart, Memory: limit, TaskMemory: limit}); l.Command != "" {
		p.settings.Memory /= 2
	}
	if l.Cgroup.Unified != "" && l.Resources.MemoryMaxMB >= 0 {
		current, currentErr := os.Open(l.Cgroup.Unified + "/memory.current")
		stat, statErr := os.Open(l.Cgroup.Unified + "/memory.stat")
		// They are missing where the kernel has no memory controller, and so no limit.
		if err := cmp.Or(currentErr, statErr); err == nil {
			p.memoryFiles = []*os.File{current, stat}
		} else if !errors.Is(err, os.ErrNotExist) {
			return p, err
		}
	}
	if p.sandbox.SwitchesUser() {
		p.settings.User = &protocol.ProxyUser{UID: l.User.UID, GID: l.User.GID, Groups: l.User.Groups}
	}
	// Each thread that runs Go code costs memory, and the runtime would take one for each core.
	threads := min(max(int(p.settings.Memory>>25), 1), runtime.NumCPU(), 4)
	p.argv = []string{nomad.PluginName, protocol.ProxyArgument, l.AllocID + "/" + l.Task}
	p.env = []string{"GOMAXPROCS=" + strconv.Itoa(threads), "GODEBUG=memprofilerate=0"}
	if err := p.set(p.wanted()); err != nil {
		return p, err
	}
	if err = p.spawn(); err == nil {
		err = <-p.ready
	}
	if err != nil {
		return p, fmt.Errorf("start the proxy: %w", err)
	}
	return p, nil
}

func (p *proxy) exists() bool { return p.sandbox != nil }

func (p *proxy) wanted() []protocol.Listener {
	return slices.DeleteFunc(slices.Clone(p.config.Listeners), func(l protocol.Listener) bool {
		return p.closed || p.phase == draining || p.phase == upstreamsOnly && !l.Upstream
	})
}

// spawn starts a process. If it fails with pid set, reap will report a death.
func (p *proxy) spawn() error {
	link, theirs, err := jsonsock.Pair(0)
	if err != nil {
		return err
	}
	defer theirs.Close()
	files := []uintptr{
		os.Stdin.Fd(), os.Stderr.Fd(), os.Stderr.Fd(), protocol.ProxyLinkFD: theirs.Fd(),
		protocol.ProxyTaskDirFD: uintptr(p.dirs[0].FD), protocol.ProxySharedDirFD: uintptr(p.dirs[1].FD),
	}
	if p.pid, err = p.sandbox.Start(p.argv, p.env, files); err != nil {
		return errors.Join(err, link.Close())
	}
	p.link = link
	for _, socket := range p.open {
		socket.sent = false
	}
	if err := p.send(p.settings, p.memoryFiles...); err != nil {
		return err
	}
	return p.applyAndAwait()
}

// applyAndAwait has ready say whether the proxy took the snapshot.
func (p *proxy) applyAndAwait() error {
	answer, theirs, err := jsonsock.Pair(protocol.MaxMessage)
	if err != nil {
		p.kill()
		return err
	}
	defer theirs.Close()
	ready := make(chan error, 1)
	p.ready = ready
	go func() {
		defer answer.Close()
		var report protocol.Reply
		_ = answer.SetDeadline(time.Now().Add(proc.Timeout)) // it was just made
		if err := answer.Receive(&report); err != nil {
			report.Error = "it did not answer; see the task's stderr log, and give the task at least 16 MB of memory"
		}
		ready <- report.Err()
	}()
	return p.apply(theirs)
}

func (p *proxy) apply(report *os.File) error {
	for key, socket := range p.open {
		if socket.sent {
			continue
		}
		if err := p.send(protocol.ProxyMessage{Operation: protocol.ProxyListen, Address: key.Address}, socket.File); err != nil {
			return err
		}
		socket.sent = true
	}
	return p.send(protocol.ProxyMessage{Operation: protocol.ProxyApply}, p.config.Snapshot, report)
}

// send kills a proxy that does not take the message, since it would miss a deny too.
func (p *proxy) send(message protocol.ProxyMessage, files ...*os.File) error {
	if p.link == nil {
		return errNoProxy
	}
	message.Files = len(files)
	if err := cmp.Or(p.link.SetWriteDeadline(time.Now().Add(sendTimeout)), p.link.Send(message, files...)); err != nil {
		p.kill()
		return errNoProxy
	}
	return nil
}

func (p *proxy) kill() {
	if p.pid != 0 {
		_ = unix.Kill(p.pid, unix.SIGKILL) // it is our child, and not yet reaped
	}
}

// configure passes a snapshot on even if a listener fails, since it may hold a deny.
func (p *proxy) configure(c call) error {
	if !p.exists() || len(c.files) != 2 {
		return errors.New("this needs a task with a proxy, a snapshot and a socket for the report")
	}
	// The caller closes the old snapshot in place of the new one.
	p.config.Snapshot, c.files[0] = c.files[0], p.config.Snapshot
	p.config.Listeners = c.Listeners
	return cmp.Or(p.set(p.wanted()), p.apply(c.files[1]))
}

func (p *proxy) report(c call) error {
	if !p.exists() || len(c.files) != 1 {
		return errors.New("this needs a task with a proxy, and a socket for the report")
	}
	return p.send(protocol.ProxyMessage{Operation: protocol.ProxyReport}, c.files[0])
}

// died plans the next start, or gives up.
func (p *proxy) died(cause string) {
	if p.link != nil {
		_ = p.link.Close() // nobody reads it
	}
	p.pid, p.link, p.ready = 0, nil, nil
	if p.phase == draining {
		return
	}
	p.deaths = append(slices.DeleteFunc(p.deaths, func(at time.Time) bool { return time.Since(at) > deathWindow }), time.Now())
	if len(p.deaths) >= maxDeaths {
		p.failure = fmt.Sprintf("the proxy died %d times within %s; the last time it %s", maxDeaths, deathWindow, cause)
		return
	}
	logLine("the proxy %s, and is started again", cause)
	p.restartTimer = time.After(wait.Doubled(len(p.deaths), 125*time.Millisecond, closeAfter))
	if p.closeTimer == nil {
		p.closeTimer = time.After(closeAfter)
	}
}

func (p *proxy) restart() {
	p.settings.Restarts++
	if err := p.spawn(); err != nil && p.pid == 0 {
		p.died("could not start: " + err.Error())
	}
}

// closeListeners makes TCP checks fail, so that callers go elsewhere.
func (p *proxy) closeListeners() {
	p.closed = true
	_ = p.set(nil) // it opens nothing
}

// answered deals with a new process's first answer.
func (p *proxy) answered(err error) {
	if err == nil && p.closed {
		p.closed = false
		if err = cmp.Or(p.set(p.wanted()), p.applyAndAwait()); err != nil {
			p.closeListeners() // and the next start tries again
		}
	}
	if err != nil {
		logLine("the proxy cannot serve: %v", err)
		p.kill()
		return
	}
	p.closeTimer = nil
}

// stopInbound is the first step of a stop.
func (p *proxy) stopInbound() {
	p.phase = max(p.phase, upstreamsOnly)
	_ = p.set(p.wanted()) // what cannot be opened was reported before
}

// drain is the second.
func (p *proxy) drain() {
	p.phase, p.restartTimer = draining, nil
	p.release()
	_ = p.send(protocol.ProxyMessage{Operation: protocol.ProxyDrain}) // else it is dead, or killed
}
