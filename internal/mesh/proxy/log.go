package proxy

import (
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/printable"
)

// At most logBurst lines are written at once, and then one each second.
const logBurst = 20

// logger writes to the task's log. A log that nobody reads holds up no connection.
type logger struct {
	limiter *rate.Limiter
	lines   chan string
	flushed chan struct{}
	dropped atomic.Uint64
}

func newLogger(out io.Writer) *logger {
	l := &logger{limiter: rate.NewLimiter(1, logBurst), lines: make(chan string, logBurst), flushed: make(chan struct{}, 1)}
	go func() {
		for line := range l.lines {
			if line == "" {
				l.flushed <- struct{}{}
			} else {
				_, _ = io.WriteString(out, line) // there is nowhere else to say so
			}
		}
	}()
	return l
}

// printf takes text that a peer chose, and keeps it to one short line.
func (l *logger) printf(format string, args ...any) {
	if !l.limiter.Allow() {
		l.dropped.Add(1)
		return
	}
	text := printable.Line(fmt.Sprintf("%.700s", fmt.Sprintf(format, args...)))
	if dropped := l.dropped.Swap(0); dropped > 0 {
		text += fmt.Sprintf(" (%d earlier lines were left out)", dropped)
	}
	select {
	case l.lines <- fmt.Sprintf("%s %s: %s\n", time.Now().UTC().Format(time.RFC3339), nomad.PluginName, text):
	default:
		l.dropped.Add(1)
	}
}

// flush waits a moment for the last lines to be written.
func (l *logger) flush() {
	select {
	case l.lines <- "":
	default:
	}
	select {
	case <-l.flushed:
	case <-time.After(100 * time.Millisecond):
	}
}
