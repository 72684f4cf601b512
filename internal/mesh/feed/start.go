package feed

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/watch"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/shim"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

const (
	// routeTimeout is how long a start waits for a datacenter that does not answer.
	routeTimeout = 5 * time.Second
	// catchUpTimeout is short, since the start can go on with the stored snapshot.
	catchUpTimeout = 3 * time.Second
	// quietWait is how long a start may wait before the user is told.
	quietWait = 2 * time.Second
)

func (f *Feed) isReady(result watch.Result) bool {
	return result.Waiting == nil && (!result.RoutesPending || time.Since(f.rulesAt) >= routeTimeout)
}

// First returns what the proxy starts with: what Consul says, or the stored snapshot if
// Consul will not say. The task must have its bundle. The caller closes the file.
func (f *Feed) First(ctx context.Context, timeout time.Duration) (shim.ProxyConfig, error) {
	f.updating.Lock()
	defer f.updating.Unlock()
	if err := f.awaitFirst(ctx, timeout); err != nil {
		return shim.ProxyConfig{}, err
	}
	snapshot := f.snapshot()
	if err := f.checkRegistered(snapshot); err != nil {
		return shim.ProxyConfig{}, errfix.JobErrorf("proxy: the sidecar's registration: %w", err)
	}
	f.served = snapshot
	return configFor(snapshot)
}

// checkRegistered is for stored listeners, which may be from before the node's policy changed.
func (f *Feed) checkRegistered(snapshot *mesh.Snapshot) (err error) {
	if snapshot.Refusal != "" {
		return errors.New(snapshot.Refusal)
	}
	if f.task.Listeners.IsEmpty() {
		_, err = f.task.Check(snapshot.Listeners)
	}
	return err
}

func (f *Feed) awaitFirst(ctx context.Context, timeout time.Duration) error {
	began, stored, told := time.Now(), f.complete, false
	ticker := time.NewTicker(250 * time.Millisecond)
	defer ticker.Stop()
	for {
		result, waited := f.build(), time.Since(began)
		switch {
		case f.isReady(result) && result.Refused == nil, stored && (result.Refused != nil || result.Outage != nil || waited >= catchUpTimeout):
			return nil
		case result.Refused != nil:
			return errfix.JobErrorf("proxy: %w", result.Refused)
		case result.Waiting == nil:
		case waited >= timeout:
			return fmt.Errorf("proxy: not ready within start_timeout (%s): %w", timeout, result.Waiting)
		case waited >= quietWait && !stored && !told:
			told = true
			f.task.Event(fmt.Sprintf("Waiting up to %s for the proxy's listeners and rules: %v", timeout, result.Waiting))
		}
		select {
		case <-f.watcher.Changed():
		case <-ticker.C:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
