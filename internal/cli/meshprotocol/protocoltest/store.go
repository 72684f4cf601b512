// Package protocoltest has what tests of protocol switches share: a store of
// config entries behind Consul's HTTP API, and random graphs of entries. The
// store knows check-and-set and nothing of which entries fit together; real
// Consul judges that, in e2e/protocol.
package protocoltest

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// A Store answers requests under /v1/config. Its zero value is empty.
type Store struct {
	mu      sync.Mutex
	entries map[string]stored
	index   uint64
}

type stored struct {
	fields map[string]json.RawMessage
	index  uint64
}

func (s stored) MarshalJSON() ([]byte, error) {
	fields := maps.Clone(s.fields)
	fields["ModifyIndex"] = strconv.AppendUint(nil, s.index, 10)
	return json.Marshal(fields)
}

// Put stores entries, given as JSON, whatever is there.
func (s *Store) Put(entries ...string) {
	for _, entry := range entries {
		if _, err := s.put([]byte(entry), ""); err != nil {
			panic(fmt.Sprintf("bad entry %s: %v", entry, err))
		}
	}
}

// Dump returns the JSON of each entry, without its index, by "kind/name".
func (s *Store) Dump() map[string]string {
	s.mu.Lock()
	defer s.mu.Unlock()
	dump := map[string]string{}
	for key, e := range s.entries {
		dump[key] = Canonical(e.fields)
	}
	return dump
}

// Canonical writes an entry with sorted keys and without Consul's bookkeeping.
func Canonical(fields map[string]json.RawMessage) string {
	tree := map[string]any{}
	for name, raw := range fields {
		var value any
		if err := json.Unmarshal(raw, &value); err != nil {
			panic(err)
		}
		if name != "CreateIndex" && name != "ModifyIndex" && name != "Hash" {
			tree[name] = value
		}
	}
	return JSON(tree)
}

// JSON encodes a value that is known to be encodable.
func JSON[T any](value T) string {
	text, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return string(text)
}

func (s *Store) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	path := strings.ToLower(strings.TrimPrefix(r.URL.Path, "/v1/config/"))
	cas := r.URL.Query().Get("cas")
	switch {
	case r.Method == http.MethodPut:
		body, _ := io.ReadAll(r.Body)
		written, err := s.put(body, cas)
		if err != nil {
			http.Error(w, "Request decoding failed: "+err.Error(), http.StatusBadRequest)
			return
		}
		Reply(w, written)
	case r.Method == http.MethodDelete:
		Reply(w, s.remove(path, cas))
	case !strings.Contains(path, "/"):
		Reply(w, s.list(path+"/"))
	default:
		s.mu.Lock()
		defer s.mu.Unlock()
		if e, ok := s.entries[path]; ok {
			Reply(w, e)
			return
		}
		http.Error(w, "Config entry not found", http.StatusNotFound)
	}
}

// Reply answers with JSON and the headers that Consul's and Nomad's clients read.
func Reply[T any](w http.ResponseWriter, value T) {
	for _, product := range []string{"Consul", "Nomad"} {
		w.Header().Set("X-"+product+"-Index", "1")
		w.Header().Set("X-"+product+"-LastContact", "0")
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = io.WriteString(w, JSON(value))
}

func (s *Store) put(body []byte, cas string) (bool, error) {
	var id struct{ Kind, Name string }
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(body, &id); err != nil {
		return false, err
	}
	if err := json.Unmarshal(body, &fields); err != nil {
		return false, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	key := strings.ToLower(id.Kind + "/" + id.Name)
	if !s.matches(key, cas) {
		return false, nil
	}
	if s.entries == nil {
		s.entries = map[string]stored{}
	}
	s.index++
	s.entries[key] = stored{fields, s.index}
	return true, nil
}

func (s *Store) remove(key, cas string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.matches(key, cas) {
		return false
	}
	delete(s.entries, key)
	return true
}

func (s *Store) matches(key, cas string) bool {
	return cas == "" || cas == strconv.FormatUint(s.entries[key].index, 10)
}

func (s *Store) list(prefix string) []stored {
	s.mu.Lock()
	defer s.mu.Unlock()
	entries := []stored{}
	for _, key := range slices.Sorted(maps.Keys(s.entries)) {
		if strings.HasPrefix(key, prefix) {
			entries = append(entries, s.entries[key])
		}
	}
	return entries
}
