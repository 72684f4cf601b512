package doctor

import "github.com/hashicorp/hcl/hcl/ast"

// keyOf returns an item's first key, or "" if it has none left.
func keyOf(item *ast.ObjectItem) string {
	if len(item.Keys) == 0 {
		return ""
	}
	key, _ := item.Keys[0].Token.Value().(string)
	return key
}

// withoutKey returns item with its first key taken off, as ObjectList.Filter does.
func withoutKey(item *ast.ObjectItem) *ast.ObjectItem {
	rest := *item
	rest.Keys = item.Keys[min(1, len(item.Keys)):]
	return &rest
}

// children returns what is inside blocks whose own key has been taken off. HCL 1
// can put an inner key among the block's keys, in its body, or in a list of bodies.
func children(blocks ...*ast.ObjectItem) []*ast.ObjectItem {
	var items []*ast.ObjectItem
	for _, block := range blocks {
		if len(block.Keys) > 0 {
			items = append(items, block)
			continue
		}
		bodies := []ast.Node{block.Val}
		if list, ok := block.Val.(*ast.ListType); ok {
			bodies = list.List
		}
		for _, body := range bodies {
			if object, ok := body.(*ast.ObjectType); ok {
				items = append(items, object.List.Items...)
			}
		}
	}
	return items
}
