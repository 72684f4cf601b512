package deliver_test

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/spiffe/go-spiffe/v2/proto/spiffe/workload"
	"github.com/spiffe/go-spiffe/v2/svid/jwtsvid"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
	"github.com/spiffe/go-spiffe/v2/workloadapi"
	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/footprint"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

func withSocket(task, owner string) string {
	return fmt.Sprintf("deliver {\n task = %q\n owner = %q\n workload_api = true\n}", task, owner)
}

// ownSocket is a leaf task that runs a shell script; more is the rest of its task block.
func ownSocket(name, more, script string) string {
	return supplier(name, more, `command = "/bin/sh"`, fmt.Sprintf(`args = ["-c", %q]`, script), "workload_api = true")
}

// whoAmI prints the task's identity, once the socket has given it.
const whoAmI = "@BIN@/spiffe -listen 127.0.0.1:0 -peer none"

func spiffeCluster(t *testing.T) *cluster.Cluster {
	c := sharedCluster(t)
	c.Build(t, "example/spiffe")
	return c
}

// rootsSocket is one that the test itself may call.
type rootsSocket struct {
	certs, app *cluster.Task
	path       string
}

func runRootsSocket(t *testing.T, c *cluster.Cluster, id string) rootsSocket {
	job := c.Run(t, jobOf(id, service, supplier("certs", sidecar, withSocket("app", "root")), sibling("app", "raw_exec", "", "/bin/sleep", "600")))
	s := rootsSocket{certs: job.Task(t, "certs"), app: job.Task(t, "app")}
	s.app.WaitRunning(t)
	// The test's own directory may be too long for a socket's address.
	secrets, err := os.Open(s.app.Path("secrets"))
	testkit.Must(t, err)
	t.Cleanup(func() { _ = secrets.Close() })
	s.path = fmt.Sprintf("/proc/self/fd/%d/spiffe.sock", secrets.Fd())
	return s
}

func bounded(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), cluster.Scale(time.Minute))
	t.Cleanup(cancel)
	return ctx
}

func (s rootsSocket) fetch(t *testing.T) error {
	_, err := workloadapi.FetchX509SVID(bounded(t), workloadapi.WithAddr("unix://"+s.path))
	return err
}

func TestWorkloadAPIKeepsTheRulesOfTheStandard(t *testing.T) {
	c := sharedCluster(t)
	s := runRootsSocket(t, c, "standard")
	conn, err := grpc.NewClient("unix://"+s.path, grpc.WithTransportCredentials(insecure.NewCredentials()))
	testkit.Must(t, err)
	defer conn.Close()
	client, ctx := workload.NewSpiffeWorkloadAPIClient(conn), metadata.AppendToOutgoingContext(bounded(t), "workload.spiffe.io", "true")
	wantCode := func(t *testing.T, err error, code codes.Code, text string) {
		t.Helper()
		if status.Code(err) != code || !strings.Contains(err.Error(), text) {
			t.Errorf("got %v, want %s with %q", err, code, text)
		}
	}

	t.Run("the metadata is required", func(t *testing.T) {
		for _, ctx := range []context.Context{bounded(t), metadata.AppendToOutgoingContext(bounded(t), "workload.spiffe.io", "false")} {
			stream, err := client.FetchX509SVID(ctx, &workload.X509SVIDRequest{})
			testkit.Must(t, err)
			_, err = stream.Recv()
			wantCode(t, err, codes.InvalidArgument, "workload.spiffe.io: true")
			_, err = client.FetchJWTSVID(ctx, &workload.JWTSVIDRequest{})
			wantCode(t, err, codes.InvalidArgument, "workload.spiffe.io: true")
		}
	})
	t.Run("the first message comes at once, and each has the whole state", func(t *testing.T) {
		stream, err := client.FetchX509SVID(ctx, &workload.X509SVIDRequest{})
		testkit.Must(t, err)
		for range 3 {
			message, err := stream.Recv()
			testkit.Must(t, err)
			got, want := message.Svids[0], s.app.Certificate(t).Leaf
			svid, err := x509svid.ParseRaw(got.X509Svid, got.X509SvidKey)
			testkit.Must(t, err)
			roots, err := x509.ParseCertificates(got.Bundle)
			testkit.Must(t, err)
			if len(message.Svids) != 1 || !svid.Certificates[0].Equal(want) || got.SpiffeId != want.URIs[0].String() || len(roots) != 1 || want.CheckSignatureFrom(roots[0]) != nil {
				t.Fatalf("got %s with %d roots, want what the files have", got.SpiffeId, len(roots))
			}
			renew(t, c, s.certs)
		}
	})
	t.Run("stock clients neither hang nor spin for want of JWTs", func(t *testing.T) {
		at := workloadapi.WithAddr("unix://" + s.path)
		source, err := workloadapi.NewBundleSource(ctx, workloadapi.WithClientOptions(at))
		testkit.Must(t, err)
		defer source.Close()
		svid, err := workloadapi.FetchX509SVID(ctx, at)
		testkit.Must(t, err)
		bundles, err := workloadapi.FetchX509Bundles(ctx, at)
		testkit.Must(t, err)
		_, _, err = x509svid.Verify(svid.Certificates, bundles)
		testkit.Must(t, err)
		if keys, err := source.GetJWTBundleForTrustDomain(svid.ID.TrustDomain()); err != nil || !keys.Empty() {
			t.Errorf("the JWT bundle is %v, with %v", keys, err)
		}
		_, err = workloadapi.FetchJWTSVID(ctx, jwtsvid.Params{Audience: "a"}, at)
		wantCode(t, err, codes.PermissionDenied, "Consul signs no JWTs")
		_, err = workloadapi.ValidateJWTSVID(ctx, "token", "a", at)
		wantCode(t, err, codes.InvalidArgument, "Consul signs no JWTs")
	})
}

func TestCoreSiblingUnderExecGetsItsIdentityFromTheSocket(t *testing.T) {
	c := spiffeCluster(t)
	const variable = `env { SPIFFE_ENDPOINT_SOCKET = "unix://${NOMAD_SECRETS_DIR}/spiffe.sock" }`
	address := fmt.Sprint("127.0.0.1:", cluster.FreePort(t))
	job := c.Run(t, jobOf("exec-socket", service, supplier("certs", sidecar, withSocket("server", "nobody"), withSocket("caller", "nobody"), deliver("files", "noop")),
		sibling("server", "exec", variable, "@BIN@/spiffe", "-listen", address, "-peer", "db"),
		sibling("caller", "exec", variable, "@BIN@/spiffe", "-call", address, "-peer", "db", "-every", "100ms"), reader("files")))
	certs, caller := job.Task(t, "certs"), job.Task(t, "caller")
	waitCall := func() {
		caller.WaitLog(t, fmt.Sprintf("reply from serial %[1]x: hello, db with serial %[1]x", certs.Certificate(t).Leaf.SerialNumber), 1)
	}
	certs.WaitRunning(t)
	waitCall()
	certs.Restart(t)
	renew(t, c, certs)
	waitCall()
	wantNoDriverEvents(t, certs)
	for _, task := range []*cluster.Task{certs, job.Task(t, "files")} {
		if _, err := os.Lstat(task.Path("secrets/spiffe.sock")); err == nil {
			t.Errorf("task %s has a socket that it did not ask for", task.Name)
		}
	}
}

func TestCoreSocketsAddressCanBeDialledWhateverTheTasksName(t *testing.T) {
	c := spiffeCluster(t)
	names := []string{"a", "b #1", strings.Repeat("long", 30)}
	var tasks []string
	for _, name := range names {
		tasks = append(tasks, ownSocket(name, "", `cd /; echo "$SPIFFE_ENDPOINT_SOCKET"; exec `+whoAmI))
	}
	job := c.Run(t, jobOf("names", service, tasks...))
	var address string
	for _, name := range names {
		task := job.Task(t, name)
		task.WaitLog(t, "I am spiffe://", 1)
		if address, _, _ = strings.Cut(task.Stdout(), "\n"); name == "a" && !strings.HasSuffix(address, "/secrets/spiffe.sock") {
			t.Errorf("a short path became %s", address)
		}
	}
	job.Stop(t)
	cluster.Until(t, "the link to be removed", func() bool {
		_, err := os.Lstat(strings.TrimSuffix(strings.TrimPrefix(address, "unix://"), "/spiffe.sock"))
		return errors.Is(err, os.ErrNotExist)
	})
}

// One neighbour has the same user, and one is root.
func TestNeighbourCannotFetchATasksKey(t *testing.T) {
	c := spiffeCluster(t)
	const once = `python3 -c 'import socket; s = socket.socket(socket.AF_UNIX); s.connect("spiffe.sock"); print("bytes:", len(s.recv(1)))'`
	const ask = "until " + once + "; do sleep 0.1; done; exec sleep 600"
	const enter = `until [ -e "$NOMAD_ALLOC_DIR/path" ] && cd "$(cat "$NOMAD_ALLOC_DIR/path")"; do sleep 0.1; done; PATH=/usr/bin:/bin; `
	neighbour := func(name, user string) string {
		return strings.Replace(sibling(name, "raw_exec", "", "/bin/sh", "-c", enter+ask), `"nobody"`, fmt.Sprintf("%q", user), 1)
	}
	job := c.Run(t, jobOf("neighbours", service,
		ownSocket("owner", `user = "nobody"`, "cd secrets; PATH=/usr/bin:/bin; "+ask), neighbour("twin", "nobody"), neighbour("other", "daemon"), neighbour("root", "root")))
	owner := job.Task(t, "owner")
	owner.WaitRunning(t)
	if info, err := os.Lstat(owner.Path("secrets/spiffe.sock")); err != nil || info.Mode() != os.ModeSocket|0o600 {
		t.Fatalf("the socket is %v, with %v", info, err)
	}
	shared := owner.AllocDir + "/alloc"
	testkit.Must(t, os.WriteFile(shared+"/path.new", []byte(owner.Path("secrets")), 0o644))
	testkit.Must(t, os.Rename(shared+"/path.new", shared+"/path"))
	owner.WaitLog(t, "bytes: 1", 1)
	for _, name := range []string{"twin", "other", "root"} {
		task := job.Task(t, name)
		cluster.Until(t, "task "+name+" to connect", func() bool {
			// The owner could open all of these to everyone, as often as the driver closes the socket again.
			for _, path := range []string{"", "secrets", "secrets/spiffe.sock"} {
				testkit.Must(t, os.Chmod(owner.Path(path), 0o777))
			}
			return strings.HasSuffix(task.Stdout(), "\n")
		})
		if got := task.Stdout(); got != "bytes: 0\n" {
			t.Errorf("task %s printed %q, want no bytes", name, got)
		}
	}
}

func TestSocketComesBackAndFollowsNoLink(t *testing.T) {
	c := sharedCluster(t)
	s := runRootsSocket(t, c, "tampered")
	source, err := workloadapi.NewX509Source(bounded(t), workloadapi.WithClientOptions(workloadapi.WithAddr("unix://"+s.path)))
	testkit.Must(t, err)
	defer source.Close()
	victim := t.TempDir()
	testkit.Must(t, os.WriteFile(victim+"/file", []byte("mine"), 0o644))
	for i, plant := range []func() error{
		func() error { return nil },
		func() error { return os.Symlink(victim+"/file", s.path) },
		func() error { return os.Symlink(victim+"/new", s.path) },
		func() error { return os.Symlink(victim, s.path) },
		func() error { return errors.Join(os.Mkdir(s.path, 0o755), os.Symlink(victim, s.path+"/inner")) },
	} {
		testkit.Must(t, errors.Join(os.Remove(s.path), plant()))
		if i > 0 {
			renew(t, c, s.certs) // the checks grow rarer
		}
		cluster.Eventually(t, "the socket to be back", func() error { return s.fetch(t) })
	}
	entries, _ := os.ReadDir(victim)
	if info, err := os.Stat(victim + "/file"); err != nil || len(entries) != 1 || info.Mode() != 0o644 || info.Size() != 4 {
		t.Errorf("the links' targets were changed: %v, %v", entries, info)
	}
	s.certs.WaitEvent(t, `The Workload API socket of task "app" was changed, removed or mounted over`)
	cluster.Until(t, "the first connection to have the last certificate", func() bool {
		svid, err := source.GetX509SVID()
		return err == nil && svid.Certificates[0].Equal(s.app.Certificate(t).Leaf)
	})
}

// flood opens calls and abandons them as fast as it can, and reads nothing.
func flood(ctx context.Context, path string) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
	if err != nil {
		wait.Sleep(ctx, 10*time.Millisecond)
		return
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	defer conn.Close()
	framer, block := http2.NewFramer(conn, nil), new(strings.Builder)
	encoder := hpack.NewEncoder(block)
	_, err = io.WriteString(conn, http2.ClientPreface)
	for id, err := uint32(1), errors.Join(err, framer.WriteSettings()); err == nil; id += 2 {
		block.Reset()
		for _, field := range [][2]string{
			{":method", "POST"}, {":scheme", "http"}, {":authority", "a"}, {":path", "/SpiffeWorkloadAPI/FetchX509SVID"},
			{"content-type", "application/grpc"}, {"workload.spiffe.io", "true"},
		} {
			_ = encoder.WriteField(hpack.HeaderField{Name: field[0], Value: field[1]}) // a builder takes all
		}
		err = errors.Join(framer.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: []byte(block.String()), EndHeaders: true}), framer.WriteData(id, true, make([]byte, 5)))
		if id > 15 {
			err = errors.Join(err, framer.WriteRSTStream(id-14, http2.ErrCodeCancel))
		}
	}
}

// It has a client of its own, so that the plugin's memory and time are its alone.
func TestFloodOfOneSocketHarmsNeitherThePluginNorAnotherTask(t *testing.T) {
	c := ownCluster(t, cluster.Config{Client: cluster.NomadConfig{Plugin: `issuer = "servers"`}})
	flooded, quiet := runRootsSocket(t, c, "flooded"), runRootsSocket(t, c, "quiet")
	testkit.Must(t, quiet.fetch(t))
	plugin := func() footprint.Process {
		p, err := footprint.Read(c.Client.PluginPID(t))
		testkit.Must(t, err)
		return p
	}
	before, began := plugin(), time.Now()
	ctx, cancel := context.WithTimeout(t.Context(), 6*time.Second)
	defer cancel()
	var wg sync.WaitGroup
	for range 200 {
		wg.Go(func() {
			for ctx.Err() == nil {
				flood(ctx, flooded.path)
			}
		})
	}
	var peak uint64
	for wait.Sleep(ctx, 500*time.Millisecond) {
		renew(t, c, flooded.certs)
		testkit.Must(t, quiet.fetch(t))
		peak = max(peak, plugin().Private)
	}
	wg.Wait()
	grown, share := (int64(peak)-int64(before.Private))>>20, (plugin().CPUSeconds-before.CPUSeconds)/time.Since(began).Seconds()
	if t.Logf("the plugin grew by %d MiB, and used %.2f of a core", grown, share); grown > 20 || share > 0.25 {
		t.Error("want at most 20 MiB and a quarter of a core")
	}
	cluster.Eventually(t, "the flooded socket to answer again", func() error { return flooded.fetch(t) })
}
