package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"sync"
	"time"
)

const (
	// callGap passes between two steps, so that the traffic does not starve the agents on two cores.
	callGap = 100 * time.Millisecond
	// stepTimeout outlasts the longest cut of a link, and TCP's backoff after it.
	stepTimeout = 3 * time.Minute

	shortCall, longCall = 1, 3000
	largestStep         = 256 << 10
)

// echo is every instance's program. After a line with the caller's name it sends its own, and then what it reads.
func (w *world) echo(name string, stream io.ReadWriter) {
	reader := bufio.NewReader(stream)
	caller, err := reader.ReadString('\n')
	if err != nil {
		return
	}
	received := func(int) {}
	if strings.TrimSpace(caller) == suspect {
		defer w.checker.suspectConnected()()
		received = func(n int) { w.checker.suspectSent(name, n) }
	}
	received(len(caller))
	_, err = fmt.Fprintln(stream, name)
	for buffer := make([]byte, 32<<10); err == nil; {
		n, readErr := reader.Read(buffer)
		if err = readErr; n > 0 {
			received(n)
			_, writeErr := stream.Write(buffer[:n])
			err = errors.Join(err, writeErr)
		}
	}
}

// startCalls has each caller make short calls and one long one, in each protocol, until stop.
func (w *world) startCalls() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	for _, from := range w.mesh.callers {
		for _, p := range protocols {
			open := p.client(ctx, from.node.host.Host, fmt.Sprint("127.0.0.1:", from.ports[p.name]))
			for _, steps := range []int{shortCall, longCall} {
				random := rand.New(rand.NewPCG(w.random.Uint64(), 0))
				wg.Go(func() {
					for ; ctx.Err() == nil; time.Sleep(callGap) {
						c := call{from: from, service: p.name, lastGood: time.Now()}
						if c.err = w.makeCall(ctx, &c, open, steps, random); ctx.Err() == nil {
							w.checker.ended(c)
						}
					}
				})
			}
		}
	}
	return func() {
		cancel()
		wg.Wait()
	}
}

var errHung = errors.New("it hung")

// makeCall sends random bytes in steps, and wants each back before the next.
func (w *world) makeCall(ctx context.Context, c *call, open opener, steps int, random *rand.Rand) (err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	watchdog := time.AfterFunc(stepTimeout, func() { cancel(errHung) })
	defer func() {
		watchdog.Stop()
		if errors.Is(context.Cause(ctx), errHung) {
			err = errHung
		}
		cancel(nil)
	}()
	stream, err := open(ctx)
	if err != nil {
		return err
	}
	// Each write is beside the read, which reports its failure too.
	written := make(chan struct{}, 1)
	write := func(data []byte) {
		_, _ = stream.Write(data)
		written <- struct{}{}
	}
	reader := bufio.NewReader(stream)
	go write([]byte(c.from.service + "\n"))
	if c.instance, err = reader.ReadString('\n'); err != nil {
		return err
	}
	c.instance = strings.TrimSpace(c.instance)
	for range steps {
		<-written
		sent := noise(random)
		go write(sent)
		got := make([]byte, len(sent))
		n, err := io.ReadFull(reader, got)
		switch {
		case !bytes.Equal(got[:n], sent[:n]):
			c.changed = n
			return errors.New("other bytes came back than were sent")
		case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
			c.missing = len(sent) - n
			return err
		case err != nil:
			return err
		}
		c.lastGood = time.Now()
		w.checker.echoed(c.service, n)
		watchdog.Reset(stepTimeout)
		time.Sleep(callGap)
	}
	<-written
	if err := stream.CloseWrite(); err != nil {
		return err
	}
	rest, err := io.ReadAll(reader)
	if c.changed = len(rest); c.changed > 0 {
		return errors.New("more bytes came back than were sent")
	}
	return err
}

// noise is mostly short, and now and then fills every buffer on the way.
func noise(random *rand.Rand) []byte {
	data := make([]byte, 1+random.IntN(largestStep>>random.IntN(16)))
	for i := range data {
		data[i] = byte(random.Uint32())
	}
	return data
}
