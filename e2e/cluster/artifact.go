package cluster

import (
	"archive/tar"
	"compress/gzip"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"testing/fstest"
)

// ServeArchive returns the URL, on loopback, of an archive that holds app/conf and app/key.
// The second is private.
func ServeArchive(t TB) string {
	files := fstest.MapFS{
		"app": {Mode: fs.ModeDir | 0o755}, "app/conf": {Data: []byte("conf\n"), Mode: 0o644}, "app/key": {Data: []byte("key\n"), Mode: 0o600},
	}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		compressed := gzip.NewWriter(w)
		defer compressed.Close()
		archive := tar.NewWriter(compressed)
		defer archive.Close()
		_ = archive.AddFS(files) // a failure shows in the download
	}))
	t.Cleanup(server.Close)
	return server.URL + "/app.tar.gz"
}
