package doctor

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/hcl/ast"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// findIgnored reports a setting for the plugin that Nomad would silently ignore. name
// is the label of the block that Nomad uses.
func (a agentConfig) findIgnored(name string) error {
	for _, file := range a.files {
		if err := ignoredIn(file.syntax, name); err != nil {
			return fmt.Errorf("%s: %w", file.path, err)
		}
	}
	for _, other := range a.Plugins {
		if other.Name != name && len(other.Config) > 0 && (other.Name == nomad.DriverName || strings.HasPrefix(other.Name, nomad.PluginName)) {
			return errfix.With(fmt.Errorf("%s: there is a block named %q too, and Nomad uses only one of the two", other.file, other.Name),
				fmt.Sprintf("move its settings to the block named %q", name))
		}
	}
	return nil
}

func ignoredIn(file *ast.ObjectList, name string) error {
	var blocks []*ast.ObjectItem
	for _, item := range file.Filter("plugin").Items {
		if keyOf(item) == name {
			blocks = append(blocks, withoutKey(item))
		}
	}
	if len(blocks) > 0 && len(file.Filter("config").Items) > 0 {
		return errfix.With(errors.New("the client ignores a config block that is outside the plugin block"), "move it inside")
	}
	for _, block := range blocks {
		if err := ignoredInBlock(block); err != nil {
			return err
		}
	}
	if len(blocks) > 1 {
		return errfix.With(fmt.Errorf("the block appears %d times, and Nomad ignores all but the last", len(blocks)), "merge them into one")
	}
	return nil
}

func ignoredInBlock(block *ast.ObjectItem) error {
	// HCL 1 turns a JSON object that holds only objects into more keys on the
	// item around it, and Nomad then finds no config.
	if len(block.Keys) > 1 && strings.EqualFold(keyOf(block), "config") {
		return errfix.With(errors.New("the client misreads a config in JSON that holds only blocks"),
			`add a key with a plain value to it, such as "issuer": "agent"`)
	}
	var settings []*ast.ObjectItem
	for _, item := range children(block) {
		switch key := keyOf(item); strings.ToLower(key) {
		case "config":
			settings = append(settings, children(withoutKey(item))...)
		case "args":
		default:
			return errfix.With(fmt.Errorf("the client ignores %.64s, which is outside config", key), "move it into config { }")
		}
	}
	if key := overwrittenKey(settings); key != "" {
		return errfix.With(fmt.Errorf("%.64s is set twice, and Nomad ignores the first", key), "keep one")
	}
	return nil
}

// overwrittenKey returns the path of a key that has two different values.
// Repeated lists and blocks add up, so nothing is lost there.
func overwrittenKey(items []*ast.ObjectItem) string {
	for i, item := range items {
		value, isPlain := item.Val.(*ast.LiteralType)
		if !isPlain {
			if inner := overwrittenInBlocks(withoutKey(item)); inner != "" {
				return keyOf(item) + "." + inner
			}
		} else if slices.ContainsFunc(items[:i], func(earlier *ast.ObjectItem) bool {
			before, isPlain := earlier.Val.(*ast.LiteralType)
			return isPlain && keyOf(earlier) == keyOf(item) && before.Token.Text != value.Token.Text
		}) {
			return keyOf(item)
		}
	}
	return ""
}

// overwrittenInBlocks looks at each block of a list apart.
func overwrittenInBlocks(block *ast.ObjectItem) string {
	list, isList := block.Val.(*ast.ListType)
	if !isList {
		return overwrittenKey(children(block))
	}
	for _, body := range list.List {
		if key := overwrittenKey(children(&ast.ObjectItem{Val: body})); key != "" {
			return key
		}
	}
	return ""
}
