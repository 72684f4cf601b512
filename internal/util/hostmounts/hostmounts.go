// Package hostmounts finds where the host has mounted an allocation's directories.
package hostmounts

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
)

// host serves every caller. On a full node the kernel takes longer to list the mounts
// than to do all else for a start, so those that are waiting share one reading.
var host = finder{open: func() (io.ReadCloser, error) { return os.Open("/proc/self/mountinfo") }}

// Find starts to look for the bind mounts of the directories that are directly within allocDir,
// or were until they were deleted. The result may also have those of another directory by the same name.
func Find(allocDir string) (await func() ([]string, error)) { return host.find(allocDir) }

type finder struct {
	open func() (io.ReadCloser, error)

	mu sync.Mutex
	// next has not begun, and so will see every mount that was made before a caller joined it.
	next    *reading
	running bool
}

// A reading is one pass through the list.
type reading struct {
	// points has the mount points found for the name of each allocation's directory.
	points map[string][]string
	err    error
	done   chan struct{}
}

func (f *finder) find(allocDir string) (await func() ([]string, error)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.next == nil {
		f.next = &reading{points: map[string][]string{}, done: make(chan struct{})}
	}
	search, name := f.next, filepath.Base(allocDir)
	if search.points[name] = nil; !f.running {
		f.running = true
		go f.run()
	}
	return func() ([]string, error) {
		<-search.done
		return search.points[name], search.err
	}
}

func (f *finder) run() {
	for search := f.take(); search != nil; search = f.take() {
		if err := f.read(search.points); err != nil {
			search.err = fmt.Errorf("list the host's mounts: %w", err)
		}
		close(search.done)
	}
}

func (f *finder) take() (search *reading) {
	f.mu.Lock()
	defer f.mu.Unlock()
	search, f.next, f.running = f.next, nil, f.next != nil
	return search
}

func (f *finder) read(points map[string][]string) error {
	list, err := f.open()
	if err != nil {
		return err
	}
	defer list.Close()
	lines := bufio.NewScanner(list)
	lines.Buffer(nil, 1<<20) // an overlay's line lists all of its layers
	for lines.Scan() {
		source, point := sourceAndPoint(lines.Bytes())
		source = bytes.TrimSuffix(source, []byte("//deleted"))
		name := filepath.Base(filepath.Dir(unescapeMountPath(source)))
		if found, wanted := points[name]; wanted {
			points[name] = append(found, unescapeMountPath(point))
		}
	}
	return lines.Err()
}

// sourceAndPoint returns the fourth and fifth fields of a line of mountinfo.
func sourceAndPoint(line []byte) (source, point []byte) {
	for range 5 {
		source = point
		point, line, _ = bytes.Cut(line, []byte(" "))
	}
	return source, point
}

func unescapeMountPath(path []byte) string {
	if !bytes.ContainsRune(path, '\\') {
		return string(path)
	}
	return strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`).Replace(string(path))
}
