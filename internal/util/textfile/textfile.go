// Package textfile reads small text files as people save them: as UTF-8 or
// UTF-16 with a byte order mark, or with the line ends of another system. Its errors
// never hold a file's content, which may be a token or a key.
package textfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

// maxTokenFile leaves room for a JWT saved as UTF-16.
const maxTokenFile = 64 << 10

// Read returns a regular file's text with no byte order mark and with "\n" for
// every line end. UTF-16 becomes UTF-8. A file of more than limit bytes is
// refused.
func Read(path string, limit int64) ([]byte, error) {
	// Without O_NONBLOCK, opening a named pipe would wait for a writer.
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()

	info, err := file.Stat()
	switch {
	case err != nil:
		return nil, err
	case info.IsDir():
		return nil, fmt.Errorf("%s is a directory, not a file", path)
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("%s is not a regular file", path)
	}
	raw, err := io.ReadAll(io.LimitReader(file, limit+1))
	if err != nil {
		return nil, err
	}
	if int64(len(raw)) > limit {
		return nil, fmt.Errorf("%s is larger than the limit of %d bytes", path, limit)
	}
	text, err := Decode(raw)
	if err != nil {
		return nil, fmt.Errorf("read %s: %w", path, err)
	}
	return text, nil
}

// Token returns the one token that a file holds, without the space around it.
// It may be in quotes, or assigned to a variable as in an environment file.
func Token(path string) (string, error) {
	text, err := Read(path, maxTokenFile)
	if err != nil {
		return "", err
	}
	token := unquote(withoutVariable(strings.TrimSpace(string(text))))
	if token == "" {
		return "", errfix.With(fmt.Errorf("%s is empty", path), "write the token's secret ID into it")
	}
	if !IsToken(token) || strings.Contains(token, `"`) {
		return "", errfix.With(fmt.Errorf("%s holds more than a token", path), "leave only the secret ID in it")
	}
	return token, nil
}

// withoutVariable requires a name such as CONSUL_HTTP_TOKEN, since a token from
// before Consul 1.4 may itself hold "=".
func withoutVariable(line string) string {
	name, value, assigned := strings.Cut(strings.TrimPrefix(line, "export "), "=")
	if assigned && IsToken(name) && strings.HasSuffix(name, "_TOKEN") {
		return value
	}
	return line
}

func unquote(text string) string {
	if last := len(text) - 1; last > 0 && text[0] == text[last] && (text[0] == '"' || text[0] == '\'') {
		return text[1:last]
	}
	return text
}

// IsToken reports whether text is one word of ASCII, fit for an HTTP header.
func IsToken(text string) bool {
	return text != "" && !strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' })
}

// Decode is Read for bytes that come from elsewhere.
func Decode(raw []byte) ([]byte, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), raw)
	if err != nil || bytes.IndexByte(text, 0) >= 0 {
		return nil, errfix.With(errors.New("it is not text, or is UTF-16 with no byte order mark"), "save it as UTF-8")
	}
	text = bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n"))
	text = bytes.ReplaceAll(text, []byte("\r"), []byte("\n"))
	// A bundle joined from several files has a mark at the start of each.
	text = bytes.ReplaceAll(text, []byte("\n\ufeff"), []byte("\n"))
	return bytes.TrimLeft(text, "\ufeff"), nil
}
