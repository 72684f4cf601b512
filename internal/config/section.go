package config

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// section is one block's values, sorted by kind. It keeps the first problem
// found in any block, so that decoders need not check after each key.
type section struct {
	prefix string
	texts  map[string]string
	flags  map[string]bool
	lists  map[string][]string
	blocks map[string][]*section
	err    *error
}

func newSection(raw map[string]any, schema Schema, prefix string, err *error) *section {
	s := &section{
		prefix: prefix,
		texts:  map[string]string{},
		flags:  map[string]bool{},
		lists:  map[string][]string{},
		blocks: map[string][]*section{},
		err:    err,
	}
	for _, name := range slices.Sorted(maps.Keys(raw)) {
		value := raw[name]
		if i := slices.IndexFunc(schema, func(key Key) bool { return key.Name == name }); i >= 0 {
			s.add(schema[i], value)
		} else if len(elements(value)) > 0 {
			// An unknown key with no value comes from another release's schema.
			s.check(fmt.Sprintf("%.64q", name), schema.UnknownKey())
		}
	}
	return s
}

// UnknownKey returns the error for a key that s lacks.
func (s Schema) UnknownKey() error {
	names := make([]string, len(s))
	for i, key := range s {
		names[i] = key.Name
	}
	return errfix.With(errors.New("unknown key"), "the keys here are "+strings.Join(names, ", "))
}

// add stores one value. Its errors quote none, since it may be a secret.
func (s *section) add(key Key, value any) {
	if value == nil {
		return
	}
	items := elements(value)
	if key.Limit > 0 && len(items) > key.Limit {
		s.failf(key.Name, "%d entries are more than the limit of %d", len(items), key.Limit)
		return
	}
	switch key.Kind {
	case Text:
		text, err := asText(value)
		s.check(key.Name, err)
		s.texts[key.Name] = text
	case Flag:
		text, _ := asText(value)
		flag, err := parseBool(text)
		s.check(key.Name, err)
		s.flags[key.Name] = flag
	case List, StrictList:
		if key.Kind == StrictList && reflect.TypeOf(value).Kind() != reflect.Slice {
			s.failf(key.Name, `write a list in brackets, as in %s = ["..."]`, key.Name)
		}
		s.addList(key.Name, value)
	case Map:
		s.addMap(key.Name, items)
	case Block, Blocks:
		s.addBlocks(key, items)
	}
}

func (s *section) addList(name string, value any) {
	// "-c file" as one argument is never what was meant.
	if text, ok := value.(string); ok && name == "args" && strings.ContainsAny(text, " \t\n") {
		s.failf(name, `write a list with one entry for each argument, such as ["-c", "app.conf"]`)
	}
	list := []string{}
	for i, item := range elements(value) {
		text, err := asText(item)
		if err != nil {
			s.failf(name, "entry %d: %w", i+1, err)
		}
		list = append(list, text)
	}
	s.lists[name] = list
}

// addMap merges the blocks into one, whose values are all text.
func (s *section) addMap(name string, items []any) {
	merged := newSection(nil, nil, s.prefix+name+".", s.err)
	for _, item := range items {
		raw, ok := item.(map[string]any)
		if !ok {
			s.failf(name, "write it as a block: %s { ... }", name)
			return
		}
		for _, key := range slices.Sorted(maps.Keys(raw)) {
			short := fmt.Sprintf("%.64s", key)
			if merged.has(short) {
				merged.check(short, errRepeated)
			}
			merged.add(Key{Name: short, Kind: Text}, raw[key])
		}
	}
	if len(merged.texts) > 0 {
		s.blocks[name] = []*section{merged}
	}
}

func (s *section) addBlocks(key Key, items []any) {
	if key.Kind == Block && len(items) > 1 {
		s.check(key.Name, errfix.With(fmt.Errorf("the block appears %d times", len(items)), "merge them into one"))
		return
	}
	for i, item := range items {
		raw, ok := item.(map[string]any)
		if !ok {
			s.failf(key.Name, "write it as a block: %s { ... }", key.Name)
			return
		}
		prefix := s.prefix + key.Name + "."
		if key.Kind == Blocks {
			prefix = fmt.Sprintf("%s%s block %d: ", s.prefix, key.Name, i+1)
		}
		s.blocks[key.Name] = append(s.blocks[key.Name], newSection(raw, key.Keys, prefix, s.err))
	}
}

// elements returns the items of a slice of any type, or else the value alone.
func elements(value any) []any {
	if value == nil {
		return nil
	}
	slice := reflect.ValueOf(value)
	if slice.Kind() != reflect.Slice {
		return []any{value}
	}
	items := make([]any, slice.Len())
	for i := range items {
		items[i] = slice.Index(i).Interface()
	}
	return items
}

func asText(value any) (string, error) {
	switch v := reflect.ValueOf(value); {
	case v.Kind() == reflect.String:
		if strings.ContainsRune(v.String(), 0) {
			return "", errors.New("remove the NUL character")
		}
		return v.String(), nil
	case v.CanFloat():
		return strconv.FormatFloat(v.Float(), 'f', -1, 64), nil
	case v.CanInt(), v.CanUint(), v.Kind() == reflect.Bool:
		return fmt.Sprint(value), nil
	}
	return "", errors.New("write one value, in quotes")
}

func (s *section) failf(key, format string, args ...any) {
	s.check(key, fmt.Errorf(format, args...))
}

func (s *section) check(key string, err error) {
	if err != nil && *s.err == nil {
		*s.err = fmt.Errorf("%s%s: %w", s.prefix, key, err)
	}
}

// has reports whether the key has a value. Empty text and an empty list count
// as none, since that is what a job's unused variables give.
func (s *section) has(key string) bool {
	_, flag := s.flags[key]
	return flag || s.text(key) != "" || len(s.lists[key]) > 0 || len(s.blocks[key]) > 0
}

// refuse fails if any of the keys is set where it would have no effect.
func (s *section) refuse(needs string, keys ...string) {
	for _, key := range keys {
		if s.has(key) {
			s.check(key, errfix.With(fmt.Errorf("has no effect without %s", needs), "set that, or remove "+key))
		}
	}
}

func (s *section) require(key, hint string) {
	if !s.has(key) {
		s.check(key, errfix.With(errors.New("is required"), hint))
	}
}

func (s *section) text(key string) string { return strings.TrimSpace(s.texts[key]) }

func (s *section) flag(key string, fallback bool) bool {
	if flag, ok := s.flags[key]; ok {
		return flag
	}
	return fallback
}

// block returns the named block, or an empty one if it was left out.
func (s *section) block(key string) *section {
	if blocks := s.blocks[key]; len(blocks) > 0 {
		return blocks[0]
	}
	return &section{prefix: s.prefix + key + ".", err: s.err}
}

// value parses a key's text, or returns fallback if there is none.
func value[T any](s *section, key string, fallback T, parse func(string) (T, error)) T {
	if !s.has(key) {
		return fallback
	}
	parsed, err := parse(s.text(key))
	s.check(key, err)
	return parsed
}

// values parses each entry of a list and drops repeats.
func values[T comparable](s *section, key string, parse func(string) (T, error)) []T {
	var list []T
	for _, text := range s.lists[key] {
		parsed, err := parse(strings.TrimSpace(text))
		s.check(key, err)
		if !slices.Contains(list, parsed) {
			list = append(list, parsed)
		}
	}
	return list
}
