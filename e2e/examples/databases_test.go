package examples_test

import (
	"bufio"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/mesh"
)

const password = "c0ffee0123456789"

func dial(address string) (net.Conn, error) {
	conn, err := net.DialTimeout("tcp", address, mesh.Timeout())
	if err != nil {
		return nil, err
	}
	return conn, conn.SetDeadline(time.Now().Add(mesh.Timeout()))
}

func testRedis(t *testing.T, s stage) {
	mesh.PutVariable(t, s.Cluster, "redis", "password", password)
	task := s.run(t, "redis").Task(t, "redis")
	task.WaitRunning(t)
	address := task.Addr(t, "db")
	as := func(peer mesh.Peer, password string) mesh.Call {
		return func() (mesh.Reply, error) { return askRedis(address, peer.TLS(t, "cache"), password, "PING") }
	}

	before := mesh.WaitFor(t, "+PONG", as(s.caller, password))
	mesh.WantRefused(t, "a client without a certificate", "", as(s.caller.WithoutCertificate(), password))
	mesh.WaitFor(t, "-NOAUTH", as(s.stranger, "guess"))

	s.rotate()
	mesh.WaitForRenewal(t, task, before.Served, "+PONG", as(s.caller, password))
	wantNoRestart(t, task)
}

func askRedis(address string, config *tls.Config, password, command string) (mesh.Reply, error) {
	plain, err := dial(address)
	if err != nil {
		return mesh.Reply{}, err
	}
	conn := tls.Client(plain, config)
	defer conn.Close()
	if _, err := fmt.Fprintf(conn, "AUTH %s\r\n%s\r\n", password, command); err != nil {
		return mesh.Reply{}, err
	}
	replies := bufio.NewReader(conn)
	_, _ = replies.ReadString('\n') // to AUTH; a failure repeats below
	answer, err := replies.ReadString('\n')
	return mesh.Reply{Text: answer, Served: conn.ConnectionState().PeerCertificates[0]}, err
}

func postgresqlBinDir(t *testing.T) string {
	installed, _ := filepath.Glob("/usr/lib/postgresql/*/bin/initdb")
	if len(installed) == 0 {
		t.Fatal("no PostgreSQL in /usr/lib/postgresql; install Debian's postgresql")
	}
	return filepath.Dir(installed[0])
}

// postgresqlVolume returns the client's block for a new, empty volume.
func postgresqlVolume(t *testing.T) string {
	return fmt.Sprintf("\nclient {\nhost_volume \"postgresql\" { path = %q }\n}", t.TempDir())
}

func testPostgreSQL(t *testing.T, s stage) {
	binDir := postgresqlBinDir(t)
	mesh.PutVariable(t, s.Cluster, "postgresql", "password", password)
	job := s.run(t, "postgresql", "bin_dir="+binDir)
	server, client := job.Task(t, "server"), job.Task(t, "client")
	address := server.Addr(t, "db")
	as := func(peer mesh.Peer, password string) mesh.Call {
		return func() (mesh.Reply, error) {
			reply, err := greetPostgreSQL(address, peer.TLS(t, "db"))
			if err == nil {
				reply.Text = psql(binDir, address, peer, password, "select 'admit' || 'ted'")
			}
			return reply, err
		}
	}

	oldClient := client.Certificate(t)
	client.WaitLog(t, fmt.Sprintf("connected with serial %d\n", oldClient.Leaf.SerialNumber), 1)
	before := mesh.WaitFor(t, "admitted", as(s.caller, password))
	mesh.WaitFor(t, "requires a valid client certificate", as(s.caller.WithoutCertificate(), password))
	mesh.WaitFor(t, "password authentication failed", as(s.stranger, "guess"))

	s.rotate()
	mesh.WaitForRenewal(t, server, before.Served, "admitted", as(s.caller, password))
	client.WaitLog(t, fmt.Sprintf("connected with serial %d\n", client.WaitNewCertificate(t, oldClient).Leaf.SerialNumber), 1)
	wantNoRestart(t, server)
}

// greetPostgreSQL goes as far as the handshake, for the certificate that psql
// does not show.
func greetPostgreSQL(address string, config *tls.Config) (mesh.Reply, error) {
	plain, err := dial(address)
	if err != nil {
		return mesh.Reply{}, err
	}
	defer plain.Close()
	const sslRequest = "\x00\x00\x00\x08\x04\xd2\x16\x2f"
	if _, err := io.WriteString(plain, sslRequest); err != nil {
		return mesh.Reply{}, err
	}
	if _, err := plain.Read(make([]byte, 1)); err != nil {
		return mesh.Reply{}, err
	}
	conn := tls.Client(plain, config)
	if err := conn.Handshake(); err != nil {
		return mesh.Reply{}, err
	}
	return mesh.Reply{Served: conn.ConnectionState().PeerCertificates[0]}, nil
}

// psql returns the result of a query, or the reason why there is none.
func psql(binDir, address string, peer mesh.Peer, password, query string) string {
	host, port, _ := strings.Cut(address, ":")
	files := peer.Task.Path("secrets/tls")
	cmd := exec.Command(filepath.Join(binDir, "psql"), "-Atc", query)
	cmd.Env = []string{
		"PGHOST=db.service.consul", "PGHOSTADDR=" + host, "PGPORT=" + port, "PGUSER=postgres", "PGPASSWORD=" + password,
		"PGSSLMODE=verify-full", "PGSSLROOTCERT=" + files + "/ca.pem", "PGCONNECT_TIMEOUT=20", "HOME=/nonexistent",
	}
	if !peer.Anonymous {
		cmd.Env = append(cmd.Env, "PGSSLCERT="+files+"/cert.pem", "PGSSLKEY="+files+"/key.pem")
	}
	out, err := cmd.CombinedOutput()
	return fmt.Sprint(string(out), err)
}
