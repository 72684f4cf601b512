// Command spiffe is a server and a client that take their identities from the SPIFFE
// Workload API, with go-spiffe's own parts. They read no file, and follow each rotation.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"path"
	"time"

	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/spiffetls/tlsconfig"
	"github.com/spiffe/go-spiffe/v2/workloadapi"
)

func main() {
	listen := flag.String("listen", "", "serve on this `address`")
	call := flag.String("call", "", "call this `address`")
	peer := flag.String("peer", "", "the only `service` to talk to, in this datacenter")
	every := flag.Duration("every", time.Second, "the time between calls")
	flag.Parse()

	// It finds the socket through SPIFFE_ENDPOINT_SOCKET.
	source, err := workloadapi.NewX509Source(context.Background())
	check(err)
	own, err := source.GetX509SVID()
	check(err)
	// Consul's IDs end in /svc/<service>.
	peerID, err := own.ID.ReplacePath(path.Join(path.Dir(own.ID.Path()), *peer))
	check(err)
	fmt.Println("I am", own.ID)

	switch {
	case *listen != "":
		check(serve(*listen, source, peerID))
	case *call != "":
		keepCalling(*call, source, peerID, *every)
	default:
		log.Fatal("give -listen or -call")
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func serve(address string, source *workloadapi.X509Source, peer spiffeid.ID) error {
	server := &http.Server{
		Addr: address, TLSConfig: tlsconfig.MTLSServerConfig(source, source, tlsconfig.AuthorizeID(peer)),
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprintf(w, "hello, %s with serial %x", path.Base(peer.Path()), r.TLS.PeerCertificates[0].SerialNumber)
		}),
	}
	return server.ListenAndServeTLS("", "")
}

// keepCalling makes a new connection each time, so that each call shows the present certificates.
func keepCalling(address string, source *workloadapi.X509Source, peer spiffeid.ID, every time.Duration) {
	client := &http.Client{Timeout: 10 * time.Second, Transport: &http.Transport{
		DisableKeepAlives: true, TLSClientConfig: tlsconfig.MTLSClientConfig(source, source, tlsconfig.AuthorizeID(peer)),
	}}
	for ; ; time.Sleep(every) {
		response, err := client.Get("https://" + address)
		if err != nil {
			fmt.Println("failed:", err)
			continue
		}
		reply, _ := io.ReadAll(response.Body)
		response.Body.Close()
		fmt.Printf("reply from serial %x: %s\n", response.TLS.PeerCertificates[0].SerialNumber, reply)
	}
}
