// Command peer is the soak's task. It serves mutual TLS with the files in
// secrets/tls or with the Workload API, calls every other peer in turn, and keeps a journal.
package main

import (
	"crypto/tls"
	"encoding/json"
	"errors"
	"flag"
	"io"
	"log"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/spiffe/go-spiffe/v2/workloadapi"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/soak/journal"
)

const (
	// The gap keeps a dozen peers from starving the agents on two cores.
	callGap     = 50 * time.Millisecond
	callTimeout = time.Second
)

type peer struct {
	shared string
	// name is the DNS name that it verifies, if any.
	name       string
	journal    *os.File
	settings   atomic.Pointer[tls.Config]
	handshakes atomic.Int64
}

func main() {
	shared := flag.String("shared", "", "the directory for journals and addresses")
	ip := flag.String("ip", "", "the address to listen on")
	reread := flag.Bool("reread", false, "reread the files unprompted")
	volume := flag.Bool("volume", false, "add a byte to a file in /data each second")
	named := flag.Bool("named", false, "verify DNS names")
	flag.Parse()
	reloads := make(chan os.Signal, 1)
	signal.Notify(reloads, syscall.SIGHUP)

	name := filepath.Join(*shared, os.Getenv("NOMAD_ALLOC_ID"))
	file, err := os.OpenFile(name+".journal", os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	must(err)
	p := &peer{shared: *shared, journal: file}
	if *named {
		p.name = "peer.service.consul"
	}
	if _, hasSocket := workloadapi.GetDefaultAddress(); hasSocket {
		p.followSocket()
	} else {
		p.load(journal.Started)
	}
	if p.settings.Load() == nil {
		log.Fatal("started with no files to serve with")
	}

	listener, err := net.Listen("tcp", net.JoinHostPort(*ip, "0"))
	must(err)
	must(os.WriteFile(name+".address", []byte(listener.Addr().String()), 0o644))
	must(os.WriteFile(filepath.Join(os.Getenv("NOMAD_TASK_DIR"), "pid"), []byte(strconv.Itoa(os.Getpid())), 0o644))
	go p.serve(listener)
	go p.callOthers()

	for seconds := time.Tick(time.Second); ; {
		select {
		case <-reloads:
			p.load(journal.Loaded)
		case <-seconds:
			entry := journal.Entry{Kind: journal.Alive, Handshakes: p.handshakes.Swap(0)}
			if *volume {
				entry.Problem = appendByte(filepath.Join("/data", filepath.Base(name)))
			}
			p.note(entry)
			if *reread {
				p.load(journal.Loaded)
			}
		}
	}
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func (p *peer) note(entry journal.Entry) {
	entry.At = time.Now()
	must(json.NewEncoder(p.journal).Encode(entry))
}

func appendByte(path string) (problem string) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err == nil {
		_, err = file.WriteString(".")
		err = errors.Join(err, file.Close())
	}
	return describe(err)
}

func describe(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

func (p *peer) serve(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		must(err)
		go p.shakeHands(tls.Server(conn, p.settings.Load()))
	}
}

func (p *peer) callOthers() {
	for ; ; time.Sleep(callGap) {
		files, err := filepath.Glob(filepath.Join(p.shared, "*.address"))
		must(err)
		for _, file := range files {
			address, _ := os.ReadFile(file) // a peer that has gone is simply not reached
			if conn, err := net.DialTimeout("tcp", string(address), callTimeout); err == nil {
				p.shakeHands(tls.Client(conn, p.settings.Load()))
			}
			time.Sleep(callGap)
		}
	}
}

// shakeHands reports only this side's verdict on the other's certificate. The
// other side reports its own, and broken connections are the faults' doing.
func (p *peer) shakeHands(conn *tls.Conn) {
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(callTimeout))
	_, err := conn.Write([]byte{0})
	if err == nil {
		_, err = io.ReadFull(conn, make([]byte, 1))
	}
	if rejected, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		entry := journal.Entry{Kind: journal.Rejected, Problem: rejected.Error()}
		if time.Now().After(rejected.UnverifiedCertificates[0].NotAfter) {
			entry.ExpiredOn, _, _ = net.SplitHostPort(conn.RemoteAddr().String())
		}
		p.note(entry)
	} else if err == nil {
		p.handshakes.Add(1)
	}
}
