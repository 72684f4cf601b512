package workloadapi

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/spiffe/go-spiffe/v2/proto/spiffe/workload"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/taskfs"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/wait"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type served struct {
	*Socket

	t    *testing.T
	ca   meshtest.CA
	path string
}

func serve(t *testing.T) served {
	t.Parallel()
	dir, err := os.MkdirTemp("", "") // t.TempDir is too long for a socket
	testkit.Must(t, err)
	s := served{t: t, ca: meshtest.NewCA(t, "td.consul"), path: filepath.Join(dir, SocketName)}
	s.Socket = New(Task{Name: "web", InSecrets: func(use func(*taskfs.Dir, taskfs.Owner) error) error {
		secrets, err := taskfs.OpenDir(dir)
		testkit.Must(t, err)
		defer secrets.Close()
		return use(secrets, taskfs.Self())
	}})
	t.Cleanup(func() {
		s.Close()
		testkit.Must(t, os.RemoveAll(dir))
	})
	s.renew(s.ca)
	return s
}

func (s served) renew(ca meshtest.CA) (made bool) {
	made, err := s.Publish(ca.Bundle(s.t, "web"))
	testkit.Must(s.t, err)
	return made
}

func (s served) client() (workload.SpiffeWorkloadAPIClient, context.Context) {
	conn, err := grpc.NewClient("unix://"+s.path, grpc.WithTransportCredentials(insecure.NewCredentials()))
	testkit.Must(s.t, err)
	ctx, cancel := context.WithTimeout(s.t.Context(), meshtest.Timeout)
	s.t.Cleanup(func() {
		cancel()
		_ = conn.Close()
	})
	return workload.NewSpiffeWorkloadAPIClient(conn), metadata.AppendToOutgoingContext(ctx, "workload.spiffe.io", "true")
}

// greeted returns a connection, and whether the server has spoken on it.
func (s served) greeted() (net.Conn, bool) {
	conn, err := net.Dial("unix", s.path)
	testkit.Must(s.t, err)
	s.t.Cleanup(func() { _ = conn.Close() })
	testkit.Must(s.t, conn.SetDeadline(time.Now().Add(meshtest.Timeout)))
	_, err = conn.Read(make([]byte, 1))
	return conn, err == nil
}

func TestBundlesAreSentOnlyWhenTheyChange(t *testing.T) {
	s := serve(t)
	client, ctx := s.client()
	stream, err := client.FetchX509Bundles(ctx, &workload.X509BundlesRequest{})
	testkit.Must(t, err)
	next := meshtest.NewCA(t, "rebuilt.consul")
	for _, ca := range []meshtest.CA{s.ca, next} {
		if s.renew(ca) {
			t.Error("the socket was made again")
		}
		message, err := stream.Recv()
		if testkit.Must(t, err); len(message.Bundles) != 1 || string(message.Bundles["spiffe://"+ca.TrustDomain]) != string(ca.Root.Raw) {
			t.Fatalf("got %v, want the root of %s", message, ca.TrustDomain)
		}
		s.renew(ca)
	}
}

func TestCallerThatNeverReadsHoldsUpNoRenewal(t *testing.T) {
	s := serve(t)
	client, ctx := s.client()
	stream, err := client.FetchX509SVID(ctx, &workload.X509SVIDRequest{})
	testkit.Must(t, err)
	_, err = stream.Recv()
	testkit.Must(t, err)
	var last *identity.Bundle
	const renewals = 500
	for range renewals {
		last = s.ca.Bundle(t, "web")
		_, err := s.Publish(last)
		testkit.Must(t, err)
	}
	for received := 0; ; received++ {
		message, err := stream.Recv()
		if testkit.Must(t, err); string(message.Svids[0].X509Svid) == string(last.Certificate().Raw) {
			if received > renewals/2 {
				t.Errorf("%d messages were queued", received)
			}
			return
		}
	}
}

func TestLimits(t *testing.T) {
	s := serve(t)
	client, ctx := s.client()
	if _, err := client.ValidateJWTSVID(ctx, &workload.ValidateJWTSVIDRequest{Svid: strings.Repeat("a", maxRequest)}); status.Code(err) != codes.ResourceExhausted {
		t.Errorf("a long request got %v", err)
	}
	for range maxStreams {
		_, err := client.FetchX509SVID(ctx, &workload.X509SVIDRequest{})
		testkit.Must(t, err)
	}
	brief, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
	defer cancel()
	if _, err := client.FetchX509SVID(brief, &workload.X509SVIDRequest{}); status.Code(err) != codes.DeadlineExceeded {
		t.Errorf("one stream too many got %v", err)
	}

	t.Log("a new socket brings no new allowance")
	testkit.Must(t, os.Remove(s.path))
	s.renew(s.ca)
	var conn net.Conn
	for i := 1; i < maxConnections; i++ {
		var served bool
		if conn, served = s.greeted(); !served {
			t.Fatalf("connection %d was refused", i+1)
		}
	}
	if _, served := s.greeted(); served {
		t.Error("one connection too many was served")
	}
	testkit.Must(t, conn.Close())
	if !wait.Poll(handshakeTimeout/2, func() (served bool) { conn, served = s.greeted(); return served }) {
		t.Fatal("a closed connection kept its place")
	}

	began := time.Now()
	if s.Close(); time.Since(began) > handshakeTimeout/2 {
		t.Error("silent callers held up the end")
	}
	_, err := io.ReadAll(conn)
	testkit.Must(t, err)
}

func TestLinkIsMadeOnlyWhereNeededAndOnlyInOurOwnDirectory(t *testing.T) {
	const fits = maxPath - len("//"+SocketName)
	for dir, needed := range map[string]bool{"/" + strings.Repeat("a", fits): false, "/" + strings.Repeat("a", fits+1): true, "/a b": true, "/é": true, "/a%20": true} {
		if link := NewLink(dir, "/run/links", "task"); (link != nil) != needed || len(Address(dir, link)) > len("unix://")+maxPath {
			t.Errorf("%s got %s", dir, Address(dir, link))
		}
	}

	links, elsewhere := t.TempDir()+"/links", t.TempDir()
	link := NewLink("/a b", links, "task")
	testkit.Must(t, os.Symlink(elsewhere, links))
	if err := link.make(); err == nil || !strings.Contains(err.Error(), "is not a directory of the client's user") {
		t.Errorf("through a link, got %v", err)
	}
	testkit.Must(t, errors.Join(os.Remove(links), os.Mkdir(links, 0o700), os.Symlink("/wrong", link.Path), link.make()))
	target, _ := os.Readlink(link.Path)
	if info, err := os.Stat(links); err != nil || info.Mode().Perm() != 0o711 || target != "/a b" {
		t.Errorf("the link leads to %s, in %v", target, info)
	}
}
