package handshake

import (
	"bytes"
	"context"
	"net"
	"strings"
	"testing"
	"time"
	"unicode"

	"go.uber.org/goleak"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestNoAnswerHoldsUpOrFloodsTheCaller(t *testing.T) {
	defer goleak.VerifyNone(t)
	forever := func(pause time.Duration, first, chunk []byte) func(net.Conn) {
		return func(conn net.Conn) {
			_, err := conn.Write(first)
			for i := 0; err == nil && i < 1<<20; i++ {
				time.Sleep(pause)
				_, err = conn.Write(chunk)
			}
		}
	}
	record := func(kind byte, body ...byte) []byte {
		return append([]byte{kind, 3, 3, byte(len(body) >> 8), byte(len(body))}, body...)
	}
	for name, answer := range map[string]func(net.Conn){
		"silence":          func(conn net.Conn) { _, _ = new(bytes.Buffer).ReadFrom(conn) },
		"a byte at a time": forever(10*time.Millisecond, []byte{22, 3, 3, 0x40, 0}, []byte{0}),
		"endless text":     forever(0, nil, []byte("\x1b[2J\r\n")),
		"endless warnings": forever(0, nil, record(21, 1, 90)),
		"a huge message":   forever(0, record(22, 2, 0xff, 0xff, 0xff), record(22, make([]byte, 16000)...)),
	} {
		listener := testkit.Listen(t)
		go func() {
			if conn, err := listener.Accept(); err == nil {
				defer conn.Close()
				answer(conn)
			}
		}()
		ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
		began := time.Now()
		result := Do(ctx, Request{Address: listener.Addr().(*net.TCPAddr).AddrPort(), Linger: time.Minute})
		cancel()
		if result.Err == nil || result.Chain != nil || time.Since(began) > Timeout/2 {
			t.Fatalf("%s: %+v after %s", name, result, time.Since(began))
		}
		if text := result.Err.Error(); len(text) > 200 || strings.ContainsFunc(text, unicode.IsControl) {
			t.Errorf("%s: the error is %q", name, text)
		}
	}
}
