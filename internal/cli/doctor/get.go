package doctor

import (
	"context"
	"io"
	"net/http"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/endpoint"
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
func get(ctx context.Context, url string, files endpoint.TLS) (page, error) {
	ctx, cancel := context.WithTimeout(ctx, pageTimeout)
	defer cancel()
	transport, _, err := endpoint.Endpoint{Address: url, TLS: files}.Transport("page's")
	if err != nil {
		return page{}, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return page{}, err
	}
	transport.DisableKeepAlives = true
	response, err := transport.RoundTrip(request)
	if err != nil {
		return page{}, err
	}
	defer response.Body.Close()
	start, err := io.ReadAll(io.LimitReader(response.Body, maxPageStart))
	date, _ := http.ParseTime(response.Header.Get("Date")) // zero if there is none
	return page{date: date, start: string(start)}, err
}
