// Command native is a Connect-native service that holds no certificate logic
// beyond reading the leaf driver's files. It answers each request with what
// its upstream service says.
//
//	native -listen 127.0.0.1:8443 -upstream backend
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
	upstream := flag.String("upstream", "", "the Consul `service` to call")
	flag.Parse()
	if *listen == "" || *upstream == "" {
		flag.Usage()
		os.Exit(2)
	}
	mesh, err := joinMesh()
	if err != nil {
		log.Fatal(err)
	}
	// The URL's host is a service's name, which dial looks up.
	client := &http.Client{Timeout: timeout, Transport: &http.Transport{DialTLSContext: mesh.dial, DisableKeepAlives: true}}

	listener, err := tls.Listen("tcp", *listen, &tls.Config{GetConfigForClient: mesh.serverConfig})
	if err != nil {
		log.Fatal(err)
	}
	server := &http.Server{ReadHeaderTimeout: timeout, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		response, err := client.Get("https://" + *upstream)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		defer response.Body.Close()
		fmt.Fprintf(w, "hello %s; %s says: ", r.TLS.PeerCertificates[0].URIs[0], *upstream)
		if _, err := io.Copy(w, response.Body); err != nil {
			log.Print(err)
		}
	})}
	log.Fatal(server.Serve(listener))
}
