// Package tail keeps the end of a command's output, where a failure's cause is,
// so that a task cannot make the plugin hold more than a fixed amount.
package tail

import "sync"

// Buffer keeps the last Limit bytes written to it. It is safe for concurrent use.
type Buffer struct {
	Limit int

	mu   sync.Mutex
	kept []byte
}

func (b *Buffer) Write(data []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.kept = append(b.kept, data...)
	b.kept = b.kept[max(0, len(b.kept)-b.Limit):]
	return len(data), nil
}

// Bytes returns what has been kept so far.
func (b *Buffer) Bytes() []byte {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.kept
}
