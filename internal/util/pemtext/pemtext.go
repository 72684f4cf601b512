// Package pemtext reads PEM as people and older Consul releases write it.
package pemtext

import (
	"bytes"
	"encoding/pem"
	"errors"
)

// ErrDamaged is for a block that encoding/pem would skip without an error.
var ErrDamaged = errors.New("a PEM block is damaged or cut short")

// Normalize returns text in the strict form that encoding/pem needs, and its
// blocks. It accepts indented lines, and blocks joined without a final newline.
func Normalize(text []byte) (strict []byte, blocks []*pem.Block, err error) {
	const begin = "-----BEGIN"
	for line := range bytes.Lines(bytes.ReplaceAll(text, []byte(begin), []byte("\n"+begin))) {
		if line = bytes.Trim(line, " \t\r\n\u00a0\ufeff"); len(line) > 0 {
			strict = append(append(strict, line...), '\n')
		}
	}
	for block, rest := pem.Decode(strict); block != nil; block, rest = pem.Decode(rest) {
		blocks = append(blocks, block)
	}
	if len(blocks) != bytes.Count(strict, []byte(begin)) {
		return nil, nil, ErrDamaged
	}
	return strict, blocks, nil
}
