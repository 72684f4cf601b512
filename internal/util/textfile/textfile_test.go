package textfile

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"unicode/utf16"
)

func save(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func asUTF16(order binary.AppendByteOrder, text string) string {
	var raw []byte
	for _, unit := range utf16.Encode([]rune(text)) {
		raw = order.AppendUint16(raw, unit)
	}
	return string(raw)
}

func TestReadGivesTheSameTextHoweverItWasSaved(t *testing.T) {
	const want = "one\ntwo é\n"
	for name, content := range map[string]string{
		"plain":        want,
		"CRLF":         "one\r\ntwo é\r\n",
		"CR":           "one\rtwo é\r",
		"mark":         "\ufeff" + want,
		"joined files": "\ufeffone\r\n\ufefftwo é\r\n",
		"UTF-16LE":     asUTF16(binary.LittleEndian, "\ufeffone\r\ntwo é\r\n"),
		"UTF-16BE":     asUTF16(binary.BigEndian, "\ufeff"+want),
	} {
		if got, err := Read(save(t, content), 100); err != nil || string(got) != want {
			t.Errorf("%s: got %q, %v; want %q", name, got, err, want)
		}
	}
}

func TestReadRefuses(t *testing.T) {
	pipe := filepath.Join(t.TempDir(), "pipe")
	if err := syscall.Mkfifo(pipe, 0o600); err != nil {
		t.Fatal(err)
	}
	for path, want := range map[string]string{
		save(t, "123456789"):                         "limit of 8 bytes",
		save(t, "ab\x00c"):                           "not text",
		save(t, asUTF16(binary.LittleEndian, "one")): "no byte order mark; save it as UTF-8",
		save(t, asUTF16(binary.BigEndian, "one")):    "no byte order mark; save it as UTF-8",
		t.TempDir():      "is a directory",
		pipe:             "not a regular file",
		pipe + "-absent": "no such file",
	} {
		if _, err := Read(path, 8); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), path) {
			t.Errorf("got %v, want an error with %q and the path", err, want)
		}
	}
	if _, err := Read(save(t, "12345678"), 8); err != nil {
		t.Errorf("a file at the limit: %v", err)
	}
}

func TestToken(t *testing.T) {
	for _, content := range []string{"s3cret", "s3cret\n", "\ufeffs3cret \r\n\r\n", "\n\ts3cret\u00a0",
		`"s3cret"`, "'s3cret'\n", "CONSUL_HTTP_TOKEN=s3cret\n", `export NOMAD_TOKEN="s3cret"`} {
		if got, err := Token(save(t, content)); err != nil || got != "s3cret" {
			t.Errorf("Token(%q) = %q, %v", content, got, err)
		}
	}
	if got, err := Token(save(t, "czNjcmV0IQ==")); err != nil || got != "czNjcmV0IQ==" {
		t.Errorf("a token that holds = was read as %q, %v", got, err)
	}
	for content, want := range map[string]string{
		"CONSUL_HTTP_TOKEN=":             "is empty",
		`{"SecretID":"s3cret"}`:          "more than a token",
		"\xff\xfes\x003":                 "more than a token", // UTF-16 that is cut short
		`"s3cret`:                        "more than a token",
		"A_TOKEN=s3cret\nB_TOKEN=s3cret": "more than a token",
		" \r\n":                          "is empty",
		"SecretID: s3cret":               "more than a token",
		"s3cret\nX-Evil: 1":              "more than a token",
	} {
		_, err := Token(save(t, content))
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "s3cret") {
			t.Errorf("Token(%q): got %v, want %q and none of the content", content, err, want)
		}
	}
}
