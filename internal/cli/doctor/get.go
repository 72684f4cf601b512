package doctor

import (
	"context"
	"io"
	"net/http"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
)

const (
	pageTimeout = 3 * time.Second
	// maxPageStart is enough to recognise a page by.
	maxPageStart = 4 << 10
)

type page struct {
	date  time.Time
	start string
}

// get fetches a page with no token, proxy or redirect, whatever its status.
func get(ctx context.Context, url string, files config.TLS) (page, error) {
	ctx, cancel := context.WithTimeout(ctx, pageTimeout)
	defer cancel()
	tlsConfig, err := files.ClientConfig()
	if err != nil {
		return page{}, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return page{}, err
	}
	response, err := (&http.Transport{TLSClientConfig: tlsConfig, DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return page{}, err
	}
	defer response.Body.Close()
	start, err := io.ReadAll(io.LimitReader(response.Body, maxPageStart))
	date, _ := http.ParseTime(response.Header.Get("Date")) // zero if there is none
	return page{date: date, start: string(start)}, err
}
