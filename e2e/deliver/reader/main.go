// Command reader stands for a program under another driver. It loads its key
// pair as its first act, exits at once if that fails, and loads it again at
// each SIGHUP or SIGUSR1.
package main

import (
	"crypto/tls"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
)

func main() {
	once := flag.Bool("once", false, "exit after loading")
	flag.Parse()

	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGHUP, syscall.SIGUSR1)
	load("start")
	if *once {
		return
	}
	for received := range signals {
		load(received.String())
	}
}

func load(occasion string) {
	dir := filepath.Join(os.Getenv("NOMAD_SECRETS_DIR"), "tls")
	pair, err := tls.LoadX509KeyPair(filepath.Join(dir, "cert.pem"), filepath.Join(dir, "key.pem"))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s: serial %x as uid %d\n", occasion, pair.Leaf.SerialNumber, os.Getuid())
}
