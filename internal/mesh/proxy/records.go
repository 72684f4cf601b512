package proxy

import (
	"encoding/binary"
	"errors"
	"io"
)

const (
	// A TLS record starts with its type, a version and the length of the rest.
	recordHeader = 5
	// maxHandshake is room for a long chain of RSA certificates.
	maxHandshake = 32 << 10
)

var errLongHandshake = errors.New("its handshake is too long")

func recordLength(header [recordHeader]byte) int { return int(binary.BigEndian.Uint16(header[3:])) }

// recordReader ends each read where a TLS record ends. Given a part of the next one,
// crypto/tls would double its buffer, and keep that for the life of the connection.
type recordReader struct {
	header [recordHeader]byte
	// filled is how much of the header has been read, and left how much of the body has not.
	filled, left int
	// total is limited to maxHandshake until established is set.
	total       int
	established bool
}

func (r *recordReader) read(from io.Reader, data []byte) (n int, err error) {
	switch {
	case r.total > maxHandshake:
		return 0, errLongHandshake
	case r.left > 0:
		n, err = from.Read(data[:min(len(data), r.left)])
		r.left -= n
	default:
		n, err = from.Read(data[:min(len(data), recordHeader-r.filled)])
		if r.filled += copy(r.header[r.filled:], data[:n]); r.filled == recordHeader {
			r.filled, r.left = 0, recordLength(r.header)
		}
	}
	if r.total += n; r.established {
		r.total = 0
	}
	return n, err
}
