package plan

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode"
)

// An object is a JSON object whose members stay as they came.
type object map[string]json.RawMessage

func (o object) entry() *Entry {
	raw := encode(o)
	return newEntry(raw, decode[spec](raw))
}

// member returns the name under which o holds a field. Consul reads field names
// in any case, and an edit must not leave a second spelling behind.
func (o object) member(field string) string {
	for name := range o {
		if strings.EqualFold(name, field) {
			return name
		}
	}
	return field
}

func (o object) get(field string) json.RawMessage        { return o[o.member(field)] }
func (o object) set(field string, value json.RawMessage) { o[o.member(field)] = value }
func (o object) remove(field string)                     { delete(o, o.member(field)) }

// normalized returns a copy of an entry's JSON that reads the same as an object,
// as a tree and as a spec. Consul's own JSON always does; an edited backup may not.
func normalized(raw []byte) (json.RawMessage, error) {
	var tree map[string]any
	if err := json.Unmarshal(raw, &tree); err != nil {
		return nil, err
	}
	edited := []any{tree}
	for _, member := range tree {
		items, _ := member.([]any)
		edited = append(edited, items...)
	}
	for _, value := range edited {
		fields, _ := value.(map[string]any)
		seen := make(map[string]bool, len(fields))
		for name := range fields {
			folded := strings.ToLower(strings.ToUpper(name))
			if seen[folded] {
				return nil, fmt.Errorf("the field %q is spelled in two ways", folded)
			}
			seen[folded] = true
		}
	}
	return encode(decode[object](raw)), nil
}

// decode reads JSON whose shape was checked when its Entry was made.
func decode[T any](raw json.RawMessage) (value T) {
	if raw == nil {
		return value
	}
	if err := json.Unmarshal(raw, &value); err != nil {
		panic(fmt.Sprintf("a checked config entry does not decode: %v", err))
	}
	return value
}

// encode writes values that were decoded from JSON, which cannot fail.
func encode[T any](value T) json.RawMessage {
	raw, err := json.Marshal(value)
	if err != nil {
		panic(fmt.Sprintf("a config entry does not encode: %v", err))
	}
	return raw
}

// contentOf returns what an entry says, as a tree of plain JSON values. Consul
// fills in empty fields and its default namespace when it stores an entry, so
// those are left out.
func contentOf(raw json.RawMessage) map[string]any {
	tree := decode[map[string]any](encode(fieldsOf(raw)))
	for _, scope := range []string{"Namespace", "Partition"} {
		if tree[scope] == defaultScope {
			delete(tree, scope)
		}
	}
	dropEmptyFields(tree)
	return tree
}

// dropEmptyFields reports whether value is empty once its empty fields are gone.
// The keys of Meta, and those not in upper case such as a subset's name, are the
// user's data, which counts even when empty.
func dropEmptyFields(value any) (empty bool) {
	switch value := value.(type) {
	case map[string]any:
		for name, member := range value {
			if meta, ok := member.(map[string]any); ok && name == "Meta" && len(meta) > 0 {
				continue
			}
			if dropEmptyFields(member) && strings.IndexFunc(name, unicode.IsUpper) == 0 {
				delete(value, name)
			}
		}
		return len(value) == 0
	case []any:
		for _, item := range value {
			dropEmptyFields(item)
		}
		return len(value) == 0
	}
	return value == nil || value == ""
}

// lines spells the entry out with one line for each field, and for each item of
// a list or a map, so that two forms of it can be compared line by line.
func (e *Entry) lines() []string {
	if e == nil {
		return nil
	}
	tree := contentOf(e.raw)
	delete(tree, "Kind")
	delete(tree, "Name")
	var lines []string
	for _, field := range slices.Sorted(maps.Keys(tree)) {
		switch value := tree[field].(type) {
		case []any:
			for _, item := range value {
				lines = append(lines, field+": "+inline(item))
			}
		case map[string]any:
			for _, name := range slices.Sorted(maps.Keys(value)) {
				lines = append(lines, field+"."+name+": "+inline(value[name]))
			}
		default:
			lines = append(lines, field+": "+inline(value))
		}
	}
	return lines
}

// inline writes a JSON value on one line, with its keys unquoted.
func inline(value any) string {
	var parts []string
	switch value := value.(type) {
	case map[string]any:
		for _, name := range slices.SortedFunc(maps.Keys(value), subjectFirst) {
			parts = append(parts, name+": "+inline(value[name]))
		}
		return "{" + strings.Join(parts, ", ") + "}"
	case []any:
		for _, item := range value {
			parts = append(parts, inline(item))
		}
		return "[" + strings.Join(parts, ", ") + "]"
	case string:
		return fmt.Sprintf("%q", value)
	}
	return string(encode(value))
}

// subjectFirst sorts the fields that say what an item is about before the others.
func subjectFirst(a, b string) int {
	subjects := []string{"Name", "Service", "Match"}
	return cmp.Or(cmp.Compare(slices.Index(subjects, b), slices.Index(subjects, a)), cmp.Compare(a, b))
}
