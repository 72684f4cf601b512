// Command server serves TLS with a task's files, and logs when it starts, stops and is signalled.
package main

import (
	"crypto/tls"
	"flag"
	"fmt"
	"log"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"time"
)

func main() {
	listen := flag.String("listen", "127.0.0.1:0", "serve on this `address`")
	ignore := flag.Int("ignore", 0, "do nothing on this `number` of SIGHUPs")
	flag.Parse()
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGHUP, syscall.SIGTERM, syscall.SIGINT)

	var current atomic.Pointer[tls.Certificate]
	current.Store(load())
	server := &http.Server{Addr: *listen, ReadHeaderTimeout: time.Minute, TLSConfig: &tls.Config{
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return current.Load(), nil },
	}}
	go func() { log.Fatal(server.ListenAndServeTLS("", "")) }()

	report("started")
	for <-signals == syscall.SIGHUP {
		if *ignore--; *ignore < 0 {
			current.Store(load())
		}
		report("signalled")
	}
	report("stopped")
}

func report(event string) { fmt.Println(event, time.Now().Format(time.RFC3339Nano)) }

func load() *tls.Certificate {
	path := filepath.Join(os.Getenv("NOMAD_SECRETS_DIR"), "tls/combined.pem")
	pair, err := tls.LoadX509KeyPair(path, path)
	if err != nil {
		log.Fatal(err)
	}
	return &pair
}
