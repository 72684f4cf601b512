package meshprotocol

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/cli/meshprotocol/plan"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/textfile"
)

const (
	backupFormat  = "nomad-driver-leaf protocol backup"
	backupVersion = 1
	maxBackupSize = 64 << 20
)

// A Backup holds every entry that a plan writes, as it was before.
type Backup struct {
	// Created and Command are only for people to read, so no spelling of them
	// stands in the way of a restore.
	Created string `json:"created,omitempty"`
	Command string `json:"command,omitempty"`
	// TrustDomain identifies the cluster, if it has a CA.
	TrustDomain string          `json:"trust_domain,omitempty"`
	Entries     []plan.Original `json:"entries"`
}

// backupFile is a Backup as it is stored.
type backupFile struct {
	backupHeader
	// Checksum covers what the entries say and not their layout, so that it
	// survives an editor or a formatter.
	Checksum string `json:"checksum,omitempty"`
	Backup
}

// backupHeader is the part that every version of the format shares.
type backupHeader struct {
	Format  string  `json:"format"`
	Version float64 `json:"version"`
}

// Save writes the backup to a new file, and returns its absolute path once it is
// on disk. With no path it chooses a name in the working directory. It never
// replaces a file, which could be the only way back from an earlier run.
func (b Backup) Save(path string) (string, error) {
	text, err := json.MarshalIndent(backupFile{backupHeader{backupFormat, backupVersion}, b.checksum(), b}, "", "  ")
	if err != nil {
		return "", fmt.Errorf("encode the backup: %w", err)
	}
	if len(text) >= maxBackupSize {
		return "", fmt.Errorf("the backup would be over the limit of %d MiB; change fewer entries at a time", maxBackupSize>>20)
	}
	text = append(text, '\n')

	if path != "" {
		err = writeNew(path, text)
	} else {
		stem := "protocol-backup-" + time.Now().UTC().Format("20060102T150405Z")
		path = stem + ".json"
		for n := 2; ; n++ {
			if err = writeNew(path, text); !errors.Is(err, fs.ErrExist) {
				break
			}
			path = fmt.Sprintf("%s-%d.json", stem, n)
		}
	}
	if errors.Is(err, fs.ErrExist) {
		return "", fmt.Errorf("%s exists, and a backup never replaces a file; if it is from a run that was cut short, restore it first, and otherwise give -backup a new name", path)
	}
	if err != nil {
		return "", fmt.Errorf("save the backup: %w; give -backup a path that you can write", err)
	}
	return filepath.Abs(path)
}

func writeNew(path string, text []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(text)
	if err = errors.Join(err, file.Sync(), file.Close()); err != nil {
		_ = os.Remove(path)
		return err
	}
	// Some file systems cannot sync a directory, and the content is safe by now.
	if dir, err := os.Open(filepath.Dir(path)); err == nil {
		_ = dir.Sync()
		_ = dir.Close()
	}
	return nil
}

// LoadBackup reads a backup, in any layout and encoding that an editor may have
// given it, and refuses one that is damaged.
func LoadBackup(path string) (Backup, error) {
	text, err := textfile.Read(path, maxBackupSize)
	if err != nil {
		return Backup{}, err
	}
	b, err := parseBackup(text)
	if err != nil {
		return Backup{}, fmt.Errorf("cannot use %s: %w", path, err)
	}
	return b, nil
}

func parseBackup(text []byte) (Backup, error) {
	if text = bytes.TrimRightFunc(text, unicode.IsSpace); len(text) == 0 {
		return Backup{}, errors.New("it is empty")
	}
	var header backupHeader
	err := json.Unmarshal(text, &header)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		if errors.Is(json.NewDecoder(bytes.NewReader(text)).Decode(new(json.RawMessage)), io.ErrUnexpectedEOF) {
			return Backup{}, fmt.Errorf("it is cut short after %d bytes", len(text))
		}
		return Backup{}, fmt.Errorf("line %d is not valid JSON: %w", 1+bytes.Count(text[:max(syntax.Offset-1, 0)], []byte("\n")), err)
	}
	switch {
	case header.Format != backupFormat:
		return Backup{}, fmt.Errorf(`it is not a backup that a protocol command saved: its "format" is not %q`, backupFormat)
	case header.Version > backupVersion:
		return Backup{}, fmt.Errorf("it has format version %v, and this build reads version %d; use the newer build that saved it", header.Version, backupVersion)
	case header.Version != backupVersion:
		return Backup{}, fmt.Errorf(`it is damaged: "version" should be the number %d`, backupVersion)
	}

	var file backupFile
	decoder := json.NewDecoder(bytes.NewReader(text))
	// A misspelt "entry" would read as one that did not exist, and delete it.
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&file); err != nil {
		return Backup{}, fmt.Errorf("it is damaged: %w", err)
	}
	if err := file.check(text); err != nil {
		return Backup{}, fmt.Errorf("it is damaged: %w", err)
	}
	return file.Backup, nil
}

func (f backupFile) check(text []byte) error {
	if len(f.Entries) == 0 {
		return errors.New("it holds no entries")
	}
	var present struct {
		Entries []struct{ Entry json.RawMessage }
	}
	if err := json.Unmarshal(text, &present); err != nil {
		return err
	}
	seen := map[plan.Key]bool{}
	for i, o := range f.Entries {
		if err := o.Check(); err != nil {
			return err
		}
		if seen[o.Key()] {
			return fmt.Errorf("it holds %s twice", o)
		}
		seen[o.Key()] = true
		if f.Checksum == "" && present.Entries[i].Entry == nil {
			return fmt.Errorf(`%s has no "entry"; null stands for one that did not exist`, o)
		}
	}
	if f.Checksum != "" && f.Checksum != f.checksum() {
		return errors.New(`its entries do not match its checksum; if you edited them on purpose, remove the "checksum" line`)
	}
	return nil
}

func (b Backup) checksum() string {
	var lines []string
	for _, o := range b.Entries {
		lines = append(lines, fmt.Sprintf("%s/%s=%s\n", o.Kind, o.Name, o.Entry.Digest()))
	}
	slices.Sort(lines)
	return fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(strings.Join(lines, ""))))
}

// CheckCluster refuses a backup that was taken from another cluster.
func (b Backup) CheckCluster(trustDomain string) error {
	if b.TrustDomain == "" || trustDomain == "" || b.TrustDomain == trustDomain {
		return nil
	}
	return fmt.Errorf(`the backup is from the Consul cluster %s, and this is %s; check CONSUL_HTTP_ADDR, or remove the "trust_domain" line to restore it here`,
		b.TrustDomain, trustDomain)
}
