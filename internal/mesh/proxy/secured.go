package proxy

import (
	"crypto/tls"
	"slices"
)

// recordSize makes records that a peer's crypto/tls reads into 16 KiB, and not 32.
const recordSize = 15 << 10

// secured is a stream with TLS.
type secured struct {
	*tls.Conn

	socket *socket
}

func (s secured) handshake() error {
	s.socket.records = &recordReader{}
	err := s.Handshake()
	s.socket.records.established, s.socket.records.total = true, 0
	return err
}

// readNow relies on crypto/tls keeping a part of a record through a temporary error.
func (s secured) readNow(data []byte) (int, error) {
	s.socket.impatient = true
	return s.Read(data)
}

// Write has several records leave in full packets.
func (s secured) Write(data []byte) (total int, err error) {
	if len(data) > recordSize {
		s.socket.cork(1)
		defer s.socket.cork(0)
	}
	for record := range slices.Chunk(data, recordSize) {
		n, err := s.Conn.Write(record)
		if total += n; err != nil {
			return total, err
		}
	}
	return total, nil
}

func (s secured) Close() error  { return s.socket.Close() } // CloseWrite has told the peer
func (s secured) base() *socket { return s.socket }
func (s secured) abort()        { s.socket.abort() }
