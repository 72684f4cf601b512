// Command mtls is a server and a client that speak mutual TLS with nothing but
// the files that the leaf driver supplies, and read them again on SIGHUP.
//
//	mtls -listen 127.0.0.1:8443 -peer caller
//	mtls -call 127.0.0.1:8443 -peer web
package main

import (
	"crypto/tls"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"time"
)

const timeout = 30 * time.Second

func main() {
	listen := flag.String("listen", "", "serve on this `address`")
	target := flag.String("call", "", "call the server at this `address`, over and over")
	peer := flag.String("peer", "", "the only Consul `service` to talk to")
	every := flag.Duration("every", 2*time.Second, "time between calls")
	flag.Parse()
	if (*listen == "") == (*target == "") || *peer == "" {
		flag.Usage()
		os.Exit(2)
	}
	log.SetOutput(os.Stdout)

	// No retry loop: the files are in place before the first instruction.
	files, err := watchFiles()
	if err != nil {
		log.Fatal(err)
	}
	if *listen != "" {
		log.Fatal(serve(*listen, files.tlsConfig(*peer)))
	}
	client := &http.Client{Timeout: timeout, Transport: &http.Transport{
		TLSClientConfig:   files.tlsConfig(*peer),
		DisableKeepAlives: true, // so that every call shows a handshake
	}}
	for ; ; time.Sleep(*every) {
		if reply, err := call(client, *target); err != nil {
			log.Printf("call failed: %v", err)
		} else {
			log.Printf("reply: %s", reply)
		}
	}
}

func serve(address string, config *tls.Config) error {
	listener, err := tls.Listen("tcp", address, config)
	if err != nil {
		return err
	}
	log.Printf("listening on %s", address)
	server := &http.Server{
		ReadHeaderTimeout: timeout,
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprintf(w, "hello %s, from process %d", r.TLS.PeerCertificates[0].URIs[0], os.Getpid())
		}),
	}
	return server.Serve(listener)
}

func call(client *http.Client, address string) (string, error) {
	response, err := client.Get("https://" + address)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return fmt.Sprintf("%s (serial %x)", body, response.TLS.PeerCertificates[0].SerialNumber), err
}
