package sandbox

import (
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"strings"
	"unicode"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

const resolvConf = "/etc/resolv.conf"

// DNS is the group's dns block.
type DNS struct {
	Servers  []string
	Searches []string
	Options  []string
}

// WriteResolvConf writes the file for Config.ResolvConf. Each list that the
// job left empty comes from the host, as with Nomad's own drivers.
func (d DNS) WriteResolvConf(path string) error {
	host, err := os.ReadFile(resolvConf)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	text, err := d.render(string(host))
	if err != nil {
		return err
	}
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		return err
	}
	return os.Chmod(path, 0o644) // whatever the umask
}

// Check refuses what cannot stand in a resolv.conf.
func (d DNS) Check() error {
	for _, server := range d.Servers {
		if _, err := netip.ParseAddr(server); err != nil {
			return errfix.JobErrorf("dns server %q is not an IP address", server)
		}
	}
	for _, word := range slices.Concat(d.Servers, d.Searches, d.Options) {
		if strings.ContainsFunc(word, unicode.IsControl) {
			return errfix.JobErrorf("dns setting %q holds a control character", word)
		}
	}
	return nil
}

func (d DNS) render(hostConf string) (string, error) {
	if err := d.Check(); err != nil {
		return "", err
	}
	var host DNS
	for line := range strings.Lines(hostConf) {
		words := strings.Fields(line)
		if len(words) < 2 {
			continue
		}
		switch words[0] {
		case "nameserver":
			host.Servers = append(host.Servers, words[1])
		case "search", "domain":
			host.Searches = words[1:]
		case "options":
			host.Options = append(host.Options, words[1:]...)
		}
	}
	var lines []string
	for _, server := range orElse(d.Servers, host.Servers) {
		lines = append(lines, "nameserver "+server)
	}
	if searches := orElse(d.Searches, host.Searches); len(searches) > 0 {
		lines = append(lines, "search "+strings.Join(searches, " "))
	}
	if options := orElse(d.Options, host.Options); len(options) > 0 {
		lines = append(lines, "options "+strings.Join(options, " "))
	}
	return strings.Join(lines, "\n") + "\n", nil
}

func orElse(list, fallback []string) []string {
	if len(list) > 0 {
		return list
	}
	return fallback
}
