// Command demo runs the example jobs on a throw-away cluster, from the root of
// the repository. It is "make demo" and, with -keep, "make dev".
package main

import (
	"crypto/tls"
	"crypto/x509"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
)

const (
	jobFile    = "example/mtls.nomad.hcl"
	serverName = "web.service.consul"

	// A short window, so that the viewer need not wait out the default 30 s.
	pluginConfig = `
issuer          = "servers"
rotation_window = "2s"`
)

func main() {
	keep := flag.Bool("keep", false, "leave the cluster running until Ctrl-C, and do not rotate its CA")
	flag.Parse()
	cluster.Program(func(t cluster.TB) {
		c := startCluster(t)
		server, client := runExample(t, c)

		step("Calling the server as %s, with the client task's files", serverName)
		first := waitForHandshake(t, server, client, nil)
		if *keep {
			printAccess(t, c)
			select {} // cluster.Program ends the process on Ctrl-C
		}

		step("Rotating Consul's CA, and waiting for the server to present a new certificate")
		c.RotateCA(t)
		second := waitForHandshake(t, server, client, first.leaf)
		if second.reply != first.reply {
			t.Fatalf("another process answered: %q, then %q", first.reply, second.reply)
		}
		fmt.Println("    The same process now serves a certificate from the new CA.")
		showMesh(t, c)
		step("Stopping the cluster")
	})
}

func step(format string, args ...any) { fmt.Printf("==> "+format+"\n", args...) }

func startCluster(t cluster.TB) *cluster.Cluster {
	step("Starting Consul %s, and Nomad %s with the leaf driver, on loopback",
		cluster.VersionOf(t, cluster.ConsulBinary(t)), cluster.VersionOf(t, cluster.NomadBinary(t)))
	return cluster.Start(t, cluster.Config{Client: cluster.NomadConfig{Plugin: pluginConfig}})
}

func runExample(t cluster.TB, c *cluster.Cluster) (server, client *cluster.Task) {
	step("Building and running %s", jobFile)
	job := c.RunFile(t, jobFile, "program="+c.Build(t, "example/mtls"))
	server, client = job.Task(t, "server"), job.Task(t, "client")
	client.WaitLog(t, "reply:", 1)
	for _, task := range []*cluster.Task{server, client} {
		for line := range strings.Lines(task.Stdout()) {
			fmt.Printf("    %s | %s", task.Name, line)
		}
	}
	return server, client
}

type handshake struct {
	leaf  *x509.Certificate
	reply string
}

// waitForHandshake calls the server until it presents another leaf than old,
// which may be nil, and prints what it saw.
func waitForHandshake(t cluster.TB, server, client *cluster.Task, old *x509.Certificate) (h handshake) {
	cluster.Eventually(t, "the server to present a new certificate", func() (err error) {
		if h, err = call(t, server.Addr(t, "https"), client); err != nil {
			return cluster.GiveUp(err)
		}
		if h.leaf.Equal(old) {
			return fmt.Errorf("it still presents serial %x", old.SerialNumber)
		}
		return nil
	})
	fmt.Printf("    identity  %s\n", h.leaf.URIs[0])
	fmt.Printf("    names     %s\n", strings.Join(h.leaf.DNSNames, ", "))
	fmt.Printf("    serial    %x, signed by key %.8x\n", h.leaf.SerialNumber, h.leaf.AuthorityKeyId)
	fmt.Printf("    expires   %s (in %.0f hours)\n", h.leaf.NotAfter.Format(time.RFC3339), time.Until(h.leaf.NotAfter).Hours())
	fmt.Printf("    reply     %s\n", h.reply)
	return h
}

// call makes one request with Go's stock verification, by host name.
func call(t cluster.TB, address string, client *cluster.Task) (handshake, error) {
	config := &tls.Config{
		ServerName:   serverName,
		Certificates: []tls.Certificate{client.Certificate(t)},
		RootCAs:      x509.NewCertPool(),
	}
	config.RootCAs.AppendCertsFromPEM([]byte(client.ReadFile(t, "secrets/tls/ca.pem")))
	httpClient := &http.Client{
		Timeout:   cluster.Scale(30 * time.Second),
		Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true},
	}
	response, err := httpClient.Get("https://" + address)
	if err != nil {
		return handshake{}, err
	}
	defer response.Body.Close()
	reply, err := io.ReadAll(response.Body)
	return handshake{response.TLS.PeerCertificates[0], string(reply)}, err
}

func printAccess(t cluster.TB, c *cluster.Cluster) {
	for _, program := range []string{cluster.NomadBinary(t), cluster.ConsulBinary(t), c.PluginBinary(t)} {
		if link := filepath.Join(c.BinDir, filepath.Base(program)); link != program {
			if err := os.Symlink(program, link); err != nil {
				t.Fatalf("%v", err)
			}
		}
	}
	step("The cluster runs until you press Ctrl-C. In another terminal:")
	fmt.Println()
	for _, variable := range c.Env() {
		fmt.Println("export " + variable)
	}
	fmt.Printf("export PATH=%s:$PATH\n\n", c.BinDir)
	fmt.Println("nomad job status mtls")
	fmt.Printf("nomad-driver-leaf status -state-dir %s\n", c.Client.StateDir)
}
