package mesh

import (
	"os/exec"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

// Token is the second check of the nginx examples.
const Token = "0123456789abcdef"

// NginxFiles lists what the host's nginx needs in a chroot or an image.
func NginxFiles(t cluster.TB) []string {
	t.Helper()
	const nginx = "/usr/sbin/nginx"
	out, err := exec.Command("ldd", nginx).CombinedOutput()
	if err != nil {
		t.Fatalf("list the libraries of %s (Debian's nginx-light has it): %v: %s", nginx, err, out)
	}
	files := []string{nginx, "/etc/passwd", "/etc/group"}
	for word := range strings.FieldsSeq(string(out)) {
		if strings.HasPrefix(word, "/") {
			files = append(files, word)
		}
	}
	return files
}

// Nginx is a server from one of the three nginx examples.
type Nginx struct {
	Task     *cluster.Task
	Service  string
	Greeting string

	Caller, Stranger Peer
}

// Check sees whom the server admits, calls rotate, and sees the same process
// serve a new certificate.
func (n Nginx) Check(t cluster.TB, rotate func()) {
	t.Helper()
	n.Task.WaitRunning(t)
	address := n.Task.Addr(t, "https")
	as := func(peer Peer, token string) Call {
		return func() (Reply, error) { return Get(address, peer.TLS(t, n.Service), "Bearer "+token) }
	}
	before := WaitFor(t, n.Greeting, as(n.Caller, Token))
	WantRefused(t, "a client without a certificate", "No required SSL certificate", as(n.Caller.WithoutCertificate(), Token))
	// Another service passes the handshake, as the recipe says, and fails the second check.
	WaitFor(t, "403", as(n.Stranger, "guess"))

	rotate()
	WaitForRenewal(t, n.Task, before.Served, n.Greeting, as(n.Caller, Token))
	if restarts := n.Task.State(t).Restarts; restarts > 0 {
		t.Errorf("nginx restarted %d times, want a reload in place", restarts)
	}
}
