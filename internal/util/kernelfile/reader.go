package kernelfile

import (
	"io/fs"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"
)

// maxRead is several times a cgroup's memory.stat, the longest file that a Reader is used for.
const maxRead = 16 << 10

var buffers = sync.Pool{New: func() any { return new([maxRead]byte) }}

// Reader reads the same few files again and again. It keeps them open, since opening one
// costs more than reading it. The zero value is ready, and is not safe for concurrent use.
type Reader struct{ open []openFile }

type openFile struct {
	dir, name string
	fd        int
}

// Read calls use with the present text of a file, which use must not keep.
func (r *Reader) Read(dir, name string, use func(text []byte)) error {
	fd, err := r.descriptor(dir, name)
	if err != nil {
		return err
	}
	buffer := buffers.Get().(*[maxRead]byte)
	defer buffers.Put(buffer)
	n, err := uninterrupted(func() (int, error) { return unix.Pread(fd, buffer[:], 0) })
	if err != nil {
		r.Close() // the cgroup has been removed, and another may take its name
		return &fs.PathError{Op: "read", Path: filepath.Join(dir, name), Err: err}
	}
	use(buffer[:n])
	return nil
}

func (r *Reader) descriptor(dir, name string) (int, error) {
	for _, f := range r.open {
		if f.name == name && f.dir == dir {
			return f.fd, nil
		}
	}
	fd, err := open(filepath.Join(dir, name))
	if err == nil {
		r.open = append(r.open, openFile{dir, name, fd})
	}
	return fd, err
}

// Close releases the descriptors. The Reader can still be used.
func (r *Reader) Close() {
	for _, f := range r.open {
		_ = unix.Close(f.fd) // nothing was written
	}
	r.open = nil
}
