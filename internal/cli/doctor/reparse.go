package doctor

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// reparse returns a block as the plugin would get it. Nomad writes what HCL 1
// read as JSON, and reads that with HCL 2 against the plugin's schema. There an
// unknown key is an error even if it is empty, and each string is a template.
func reparse(block map[string]any, schema config.Schema, prefix string) (map[string]any, error) {
	parsed := make(map[string]any, len(block))
	for _, name := range slices.Sorted(maps.Keys(block)) {
		if name == "//" { // a comment, in HCL 2's JSON
			continue
		}
		i := slices.IndexFunc(schema, func(key config.Key) bool { return key.Name == name })
		if i < 0 {
			return nil, fmt.Errorf("%s%.64q: %w", prefix, name, schema.UnknownKey())
		}
		value, err := reparseValue(block[name], schema[i], prefix+name)
		if err != nil {
			return nil, err
		}
		parsed[name] = value
	}
	return parsed, nil
}

// reparseValue leaves a value of the wrong shape for the decoder to refuse.
func reparseValue(value any, key config.Key, path string) (any, error) {
	switch value := value.(type) {
	case string:
		text, err := evaluateTemplate(value)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		return text, nil
	case []any:
		return reparseList(value, key, path)
	case []map[string]any:
		return reparseList(value, key, path)
	case map[string]any:
		if key.Keys != nil {
			return reparse(value, key.Keys, path+".")
		}
	}
	return value, nil
}

func reparseList[T any](items []T, key config.Key, path string) ([]any, error) {
	parsed := make([]any, len(items))
	for i, item := range items {
		var err error
		if parsed[i], err = reparseValue(item, key, path); err != nil {
			return nil, err
		}
	}
	return parsed, nil
}

// evaluateTemplate undoes the two escapes, and refuses any expression. Nomad
// would take one that names no variable, but that has a plain spelling too.
func evaluateTemplate(text string) (string, error) {
	unescaped := strings.NewReplacer("$${", " ", "%%{", " ").Replace(text)
	if strings.Contains(unescaped, "${") || strings.Contains(unescaped, "%{") {
		return "", errfix.With(errors.New("the client reads the value as a template, and has no variables to fill it with"),
			`write the value itself, with "$${" or "%%{" for those very characters`)
	}
	return strings.NewReplacer("$${", "${", "%%{", "%{").Replace(text), nil
}
