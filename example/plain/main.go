// Command plain is a server and a client that know nothing of TLS or Consul. The server
// answers each line with its name and that line, and the client sends one each second.
// With -http the server answers each request with its name, the path, and who is calling.
package main

import (
	"bufio"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"time"
)

func main() {
	listen := flag.String("listen", "", "serve on this `address`")
	name := flag.String("name", "server", "the server's name")
	call := flag.String("call", "", "call this `address`")
	useHTTP := flag.Bool("http", false, "serve HTTP")
	flag.Parse()
	switch {
	case *listen != "" && *useHTTP:
		log.Fatal(http.ListenAndServe(*listen, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprintln(w, *name, r.RequestURI, r.Header.Get("X-Forwarded-Client-Cert"))
		})))
	case *listen != "":
		log.Fatal(serve(*listen, *name))
	case *call != "":
		for ; ; time.Sleep(time.Second) {
			fmt.Println("cut off:", converse(*call))
		}
	default:
		log.Fatal("give -listen or -call")
	}
}

func serve(address, name string) error {
	listener, err := net.Listen("tcp", address)
	for err == nil {
		var conn net.Conn
		if conn, err = listener.Accept(); err == nil {
			go answer(conn, name)
		}
	}
	return err
}

func answer(conn net.Conn, name string) {
	defer conn.Close()
	for lines := bufio.NewScanner(conn); lines.Scan(); {
		fmt.Fprintf(conn, "%s: %s\n", name, lines.Text())
	}
}

// converse keeps one connection for as long as it works.
func converse(address string) error {
	conn, err := net.Dial("tcp", address)
	if err != nil {
		return err
	}
	defer conn.Close()
	for replies := bufio.NewReader(conn); ; time.Sleep(time.Second) {
		fmt.Fprintln(conn, "hello")
		reply, err := replies.ReadString('\n')
		if err != nil {
			return err
		}
		fmt.Print("reply from ", reply)
	}
}
