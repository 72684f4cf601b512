package serverrpc

import (
	"bytes"
	"errors"
	"io"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/go-msgpack/v2/codec"
)

type signed struct{ CertPEM string }

func encode(t testing.TB, values ...any) []byte {
	var data bytes.Buffer
	for _, value := range values {
		if err := codec.NewEncoder(&data, newHandle()).Encode(value); err != nil {
			t.Fatal(err)
		}
	}
	return data.Bytes()
}

func TestErrorReplyIsReadToItsEnd(t *testing.T) {
	stream := bytes.NewReader(encode(t,
		replyHeader{1, "Permission denied"}, struct{}{},
		replyHeader{Seq: 2}, map[string]any{"Added": []int{1, 2}, "CertPEM": "pem"}))
	var reply signed
	if err := readReply(stream, 1, &reply); !errors.Is(err, ServerError("Permission denied")) {
		t.Errorf("the first reply gave %v", err)
	}
	if err := readReply(stream, 2, &reply); err != nil || reply.CertPEM != "pem" {
		t.Errorf("the second reply gave %+v, %v", reply, err)
	}
}

type endless struct{}

func (endless) Read(p []byte) (int, error) { return len(p), nil }

func TestBadRepliesNameTheirFault(t *testing.T) {
	header := encode(t, replyHeader{Seq: 1})
	whole := slices.Concat(header, encode(t, signed{"pem"}))
	hugeString := slices.Concat(header, []byte("\x81\xa7CertPEM\xdb\x7f\xff\xff\xff"))
	for name, tc := range map[string]struct {
		source io.Reader
		want   string
	}{
		"nothing":         {strings.NewReader(""), "without answering"},
		"no body":         {bytes.NewReader(header), "cut short"},
		"part of a body":  {bytes.NewReader(whole[:len(whole)-1]), "cut short"},
		"HTTP":            {strings.NewReader("HTTP/1.1 400 Bad Request\r\n\r\n"), "not that of a server's RPC port"},
		"another call's":  {bytes.NewReader(encode(t, replyHeader{Seq: 2}, signed{})), "not that of a server's RPC port"},
		"without an end":  {io.MultiReader(bytes.NewReader(hugeString), endless{}), "limit of 1 MiB"},
		"nested too deep": {bytes.NewReader(slices.Concat(header, []byte("\x81\xa1X"), bytes.Repeat([]byte{0x91}, MaxReply/2))), "not that of"},
	} {
		if err := readReply(tc.source, 1, new(signed)); err == nil || !strings.Contains(err.Error(), tc.want) {
			t.Errorf("%s: got %v, want %q", name, err, tc.want)
		}
	}
}

func FuzzReply(f *testing.F) {
	header := encode(f, replyHeader{Seq: 1})
	f.Add(slices.Concat(header, encode(f, signed{"pem"})))
	f.Add(slices.Concat(header, encode(f, []string{"10.0.0.1:8300"})))
	f.Add(encode(f, replyHeader{1, "No cluster leader"}, nil))
	for _, claim := range []string{"\xdd", "\xdf", "\x81\xa7CertPEM\xdb", "\x81\xa1X\xc6", "\x81\xa1X\xc9", "\x81\xa1X\xdd"} {
		f.Add(slices.Concat(header, []byte(claim+"\x7f\xff\xff\xff\x01")))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		var reply signed
		err := readReply(bytes.NewReader(data), 1, &reply)
		_ = readReply(bytes.NewReader(data), 1, new([]string))
		runtime.ReadMemStats(&after)

		if used := after.TotalAlloc - before.TotalAlloc; used > uint64(MaxReply+256*len(data)) {
			t.Errorf("a reply of %d bytes made us allocate %d", len(data), used)
		}
		if err == nil && len(reply.CertPEM) > len(data) {
			t.Errorf("decoded %d bytes out of %d", len(reply.CertPEM), len(data))
		}
	})
}
