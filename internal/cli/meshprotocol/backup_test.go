package meshprotocol

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol/plan"
)

// fixturePath pins version 1 of the format. Backups of it exist, so it never changes.
const fixturePath = "testdata/backup-v1.json"

func sampleBackup(t *testing.T) Backup {
	t.Helper()
	return Backup{
		Created:     "2026-03-14T09:26:53Z",
		Command:     "nomad-driver-leaf protocol set a b tcp",
		TrustDomain: "11111111-2222-3333-4444-555555555555.consul",
		Entries:     plan.Originals(start(t, allHTTP, router, resolver).toTCP(t)),
	}
}

func readFile(t testing.TB, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func load(t *testing.T, text string) (Backup, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "backup.json")
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return LoadBackup(path)
}

func TestBackupIsSavedInThePinnedFormat(t *testing.T) {
	path, err := sampleBackup(t).Save(filepath.Join(t.TempDir(), "backup.json"))
	if err != nil {
		t.Fatal(err)
	}
	if got := readFile(t, path); got != readFile(t, fixturePath) {
		t.Errorf("the format has changed; saved:\n%s", got)
	}
	if info, err := os.Stat(path); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("mode %v (%v), want 0600", info.Mode(), err)
	}
}

func TestBackupNeverReplacesAFile(t *testing.T) {
	backup := sampleBackup(t)
	t.Chdir(t.TempDir())
	first, err := backup.Save("")
	if err != nil {
		t.Fatal(err)
	}
	if second, err := backup.Save(""); err != nil || second == first {
		t.Errorf("a second backup in the same second went to %s (%v)", second, err)
	}
	saved := readFile(t, first)
	backup.Command = "another"
	_, err = backup.Save(first)
	wantError(t, err, "never replaces a file")
	if readFile(t, first) != saved {
		t.Error("the first backup was overwritten")
	}
}

func TestBackupThatWasSavedAgainRestoresTheSame(t *testing.T) {
	text := readFile(t, fixturePath)
	var compact bytes.Buffer
	if err := json.Compact(&compact, []byte(text)); err != nil {
		t.Fatal(err)
	}
	wide, err := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune("\ufeff"+text)))
	if err != nil {
		t.Fatal(err)
	}
	for name, variant := range map[string]string{
		"as saved":             text,
		"byte order mark":      "\ufeff" + text,
		"CRLF":                 strings.ReplaceAll(text, "\n", "\r\n"),
		"UTF-16":               string(wide),
		"another form of date": strings.Replace(text, "14T09", "14 09", 1),
		"numbers with a point": strings.Replace(text, `"version": 1`, `"version": 1.0`, 1),
		"one line":             compact.String(),
		"without a checksum":   regexp.MustCompile(`"checksum": .*`).ReplaceAllString(text, ""),
		"without its cluster":  regexp.MustCompile(`"trust_domain": .*`).ReplaceAllString(text, ""),
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t, allHTTP, router, resolver)
			before := f.Dump()
			if err := f.applier(t, 0).Apply(t.Context(), f.toTCP(t)[:3]); err != nil {
				t.Fatal(err)
			}
			backup, err := load(t, variant)
			if err != nil {
				t.Fatal(err)
			}
			p, err := plan.Restore(f.read(t).Mesh, backup.Entries)
			if err == nil {
				err = f.applier(t, 0).Apply(t.Context(), p.Steps)
			}
			if err != nil || len(p.Losses) > 0 {
				t.Fatal(err, p.Losses)
			}
			f.wantEntries(t, before)
		})
	}
}

func TestDamagedBackupIsRefusedWithTheReason(t *testing.T) {
	text := readFile(t, fixturePath)
	unchecked := regexp.MustCompile(`"checksum": .*`).ReplaceAllString(text, "")
	for want, damaged := range map[string]string{
		"it is empty":                " \n",
		"cut short":                  text[:len(text)/2],
		"line 3 is not valid JSON":   strings.Replace(text, `"version": 1`, `"version" 1`, 1),
		"after top-level value":      text + text,
		"not a backup":               router,
		"format version 2":           strings.Replace(text, `"version": 1`, `"version": 2, "new": true`, 1),
		`"version" should be`:        strings.Replace(text, `"version": 1`, `"version": "1"`, 1),
		"do not match its checksum":  strings.Replace(text, `"Service": "b"`, `"Service": "c"`, 1),
		`unknown field "entyr"`:      strings.Replace(unchecked, `"entry"`, `"entyr"`, 1),
		`has no "entry"`:             strings.Replace(unchecked, `"entry": null,`, "", 1),
		`holds service-router "x"`:   strings.Replace(unchecked, `"Name": "a"`, `"Name": "x"`, 1),
		`service-defaults "a" twice`: strings.Replace(unchecked, `"name": "b"`, `"name": "a"`, 1),
		`the kind "proxy-defaults"`:  strings.Replace(unchecked, "service-defaults", "proxy-defaults", 1),
		"not a config entry":         strings.Replace(unchecked, `"Routes": [`, `"Routes": [7,`, 1),
		"holds no entries":           regexp.MustCompile(`(?s)"entries".*`).ReplaceAllString(text, `"entries": []}`),
		"not text":                   text[:100] + strings.Repeat("\x00", 100),
	} {
		_, err := load(t, damaged)
		wantError(t, err, "backup.json", want)
	}
}

func TestEveryTruncationIsRefusedAsSuch(t *testing.T) {
	text := strings.TrimSpace(readFile(t, fixturePath))
	for end := 1; end < len(text); end++ {
		_, err := parseBackup([]byte(text[:end]))
		wantError(t, err, "cut short")
	}
}

func FuzzBackup(f *testing.F) {
	f.Add(regexp.MustCompile(`"checksum": .*`).ReplaceAllString(readFile(f, fixturePath), ""))
	f.Fuzz(func(t *testing.T, text string) {
		backup, err := parseBackup([]byte(text))
		if err != nil {
			return
		}
		p, _ := plan.Restore(nil, backup.Entries)
		for _, step := range p.Steps {
			if step.After == nil {
				t.Errorf("a restore into an empty mesh would %s", step)
			}
		}
	})
}
