package forward

import "sync"

const (
	smallBuffer = 2 << 10
	// largeBuffer makes TLS records that a peer's crypto/tls reads into 16 KiB, and not 32.
	largeBuffer = 15 << 10
)

var largeBuffers sync.Pool

// copyBuffer is small while a stream trickles or waits, and large while it flows.
type copyBuffer struct {
	small []byte
	large *[largeBuffer]byte
}

// after returns the space for the next read, given the size of the last.
func (b *copyBuffer) after(n int) []byte {
	if n < smallBuffer {
		if b.release(); b.small == nil {
			b.small = make([]byte, smallBuffer)
		}
		return b.small
	}
	if b.large == nil {
		if b.large, _ = largeBuffers.Get().(*[largeBuffer]byte); b.large == nil {
			b.large = new([largeBuffer]byte)
		}
	}
	return b.large[:]
}

func (b *copyBuffer) release() {
	if b.large != nil {
		largeBuffers.Put(b.large)
		b.large = nil
	}
}
