package plan

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync"
)

// A Kind is a type of config entry.
type Kind string

// The kinds that bear on a service's protocol.
const (
	ProxyDefaults    Kind = "proxy-defaults"
	ServiceDefaults  Kind = "service-defaults"
	Router           Kind = "service-router"
	Splitter         Kind = "service-splitter"
	Resolver         Kind = "service-resolver"
	Intentions       Kind = "service-intentions"
	Ingress          Kind = "ingress-gateway"
	HTTPRoute        Kind = "http-route"
	TCPRoute         Kind = "tcp-route"
	ExportedServices Kind = "exported-services"
)

// Kinds lists every kind that planning reads.
func Kinds() []Kind {
	return append(writableKinds(), ProxyDefaults, HTTPRoute, TCPRoute, ExportedServices)
}

// writableKinds lists what a plan may write, in the order in which traffic
// passes through them.
func writableKinds() []Kind {
	return []Kind{Ingress, Intentions, Router, Splitter, Resolver, ServiceDefaults}
}

// inChain reports whether the kind is part of its service's discovery chain.
func (k Kind) inChain() bool { return k == Router || k == Splitter || k == Resolver }

// A Key identifies an entry. Its name is in lower case, since Consul matches
// names in any case.
type Key struct {
	Kind Kind
	Name string
}

// KeyOf returns the key of the entry of this kind and name.
func KeyOf(kind Kind, name string) Key { return Key{kind, fold(name)} }

func fold(name string) string { return strings.ToLower(name) }

// An Entry is one config entry. It keeps the JSON that Consul sent, so that
// fields we do not know survive an edit. Entries are never modified, and nil
// stands for one that does not exist.
type Entry struct {
	Kind Kind
	Name string
	// Index is the entry's ModifyIndex, or 0 if it was not read from Consul.
	Index uint64

	raw  json.RawMessage
	spec spec
	// digest is worked out on first use, which most entries never see.
	digest func() string
}

func newEntry(raw json.RawMessage, s spec) *Entry {
	e := &Entry{Kind: s.Kind, Name: s.Name, Index: s.ModifyIndex, raw: raw, spec: s}
	e.digest = sync.OnceValue(func() string {
		sum := sha256.Sum256(encode(contentOf(raw)))
		return hex.EncodeToString(sum[:])
	})
	return e
}

// UnmarshalJSON reads an entry in the form of Consul's HTTP API.
func (e *Entry) UnmarshalJSON(raw []byte) error {
	var s spec
	raw, err := normalized(raw)
	if err == nil {
		err = json.Unmarshal(raw, &s)
	}
	if err != nil {
		return fmt.Errorf("not a config entry: %w", err)
	}
	if s.Kind == "" || s.Name == "" {
		return errors.New("not a config entry: it needs a Kind and a Name")
	}
	*e = *newEntry(raw, s)
	return nil
}

// Key returns the entry's identity.
func (e *Entry) Key() Key { return KeyOf(e.Kind, e.Name) }

// String names the entry, as in `service-router "web"`.
func (e *Entry) String() string { return fmt.Sprintf("%s %q", e.Kind, e.Name) }

// MarshalJSON returns what to send to Consul to store the entry.
func (e *Entry) MarshalJSON() ([]byte, error) { return json.Marshal(fieldsOf(e.raw)) }

// Digest identifies the entry's content, whatever its layout and whatever Consul
// adds in storing it. It is empty for nil.
func (e *Entry) Digest() string {
	if e == nil {
		return ""
	}
	return e.digest()
}

// Equal reports whether two entries have the same content.
func (e *Entry) Equal(other *Entry) bool { return e == other || e.Digest() == other.Digest() }

// fieldsOf returns an entry's members, less Consul's bookkeeping.
func fieldsOf(raw json.RawMessage) object {
	fields := decode[object](raw)
	delete(fields, "CreateIndex")
	delete(fields, "ModifyIndex")
	delete(fields, "Hash")
	return fields
}

// edited returns the entry as change leaves its members.
func (e *Entry) edited(change func(object)) *Entry {
	fields := fieldsOf(e.raw)
	change(fields)
	return fields.entry()
}
