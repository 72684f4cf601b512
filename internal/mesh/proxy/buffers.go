package proxy

import (
	"math"
	"sync"
	"sync/atomic"
)

// A relay reads into a buffer of one record, and into a bulk one while that is not enough.
// When stalled streams hold all of those, it makes do with a small one.
const smallBuffer, bulkBuffer = 2 << 10, 8 * recordSize

type buffers struct{ small, record, bulk lender }

// lender has a bounded number of buffers of one size.
type lender struct {
	size  int
	limit int64
	lent  atomic.Int64
	pool  sync.Pool
}

type buffer struct {
	data   []byte
	lender *lender
}

func newBuffers(l limits) *buffers {
	return &buffers{
		small:  lender{size: smallBuffer, limit: math.MaxInt64},
		record: lender{size: recordSize, limit: l.bufferMemory / 2 / recordSize},
		bulk:   lender{size: bulkBuffer, limit: l.bufferMemory / 2 / bulkBuffer},
	}
}

func (b *buffers) borrow(bulk bool) (lent *buffer) {
	if bulk {
		lent = b.bulk.lend()
	}
	if lent == nil {
		lent = b.record.lend()
	}
	if lent == nil {
		lent = b.small.lend()
	}
	return lent
}

// lend returns nil if all are lent.
func (l *lender) lend() *buffer {
	if l.lent.Add(1) > l.limit {
		l.lent.Add(-1)
		return nil
	}
	if b, ok := l.pool.Get().(*buffer); ok {
		return b
	}
	return &buffer{make([]byte, l.size), l}
}

func (b *buffer) giveBack() {
	b.lender.lent.Add(-1)
	b.lender.pool.Put(b)
}
