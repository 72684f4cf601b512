package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/hashicorp/hcl"
	"github.com/hashicorp/hcl/hcl/ast"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/nomad"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/textfile"
)

const (
	maxConfigFile = 8 << 20

	correctFile = "correct the file, since Nomad will not start with it"
)

// agentConfig is the part of a Nomad agent's configuration that concerns us.
// Nomad reads these files with HCL 1, which takes JSON too, and much that HCL 2
// refuses. We use the same parser.
type agentConfig struct {
	Region    string `hcl:"region"`
	DataDir   string `hcl:"data_dir"`
	PluginDir string `hcl:"plugin_dir"`
	BindAddr  string `hcl:"bind_addr"`
	Addresses struct {
		HTTP string `hcl:"http"`
	} `hcl:"addresses"`
	Ports struct {
		HTTP int `hcl:"http"`
	} `hcl:"ports"`
	TLS    tlsBlock `hcl:"tls"`
	Client struct {
		Enabled  bool              `hcl:"enabled"`
		AllocDir string            `hcl:"alloc_dir"`
		Options  map[string]string `hcl:"options"`
	} `hcl:"client"`
	Plugins []*pluginBlock `hcl:"plugin"`

	// consul is the block of the default cluster.
	consul consulBlock
	files  []agentFile
}

type agentFile struct {
	path   string
	syntax *ast.ObjectList
}

type tlsBlock struct {
	HTTP              bool   `hcl:"http"`
	VerifyHTTPSClient bool   `hcl:"verify_https_client"`
	CAFile            string `hcl:"ca_file"`
	CertFile          string `hcl:"cert_file"`
	KeyFile           string `hcl:"key_file"`
}

type consulBlock struct {
	Name    string `hcl:"name"`
	Address string `hcl:"address"`
	// SSL is text, so that a later false can override an earlier true.
	SSL               string `hcl:"ssl"`
	CAFile            string `hcl:"ca_file"`
	CertFile          string `hcl:"cert_file"`
	KeyFile           string `hcl:"key_file"`
	ServerServiceName string `hcl:"server_service_name"`
}

type pluginBlock struct {
	Name   string         `hcl:",key"`
	Args   []string       `hcl:"args"`
	Config map[string]any `hcl:"config"`
	// file holds the block, and replaces an earlier one whose config it voids.
	file, replaces string
}

// readAgentConfig returns nil if no other check is possible.
func readAgentConfig(paths []string) (*agentConfig, Result) {
	const wherePath = "pass -config with each file or directory that the Nomad agent is started with"
	files, err := configFiles(paths)
	if err != nil {
		return nil, failWith(err, fixForFile(err, wherePath))
	}
	if len(files) == 0 {
		return nil, fail("%s holds no .hcl or .json file", strings.Join(paths, ", ")).fix(wherePath)
	}
	agent := &agentConfig{Region: "global"}
	agent.Client.Options = map[string]string{}
	var misencoded []string
	for _, file := range files {
		text, err := textfile.Read(file, maxConfigFile)
		if err != nil {
			return nil, failWith(err, fixForFile(err, wherePath))
		}
		parsed, syntax, err := parseAgentFile(text)
		if err != nil {
			return nil, fail("%s: %v", file, err).fix(correctFile)
		}
		if !readsTheSameToNomad(file, parsed) {
			misencoded = append(misencoded, file)
		}
		agent.merge(parsed, agentFile{file, syntax})
	}

	switch {
	case len(misencoded) > 0:
		return agent, fail("Nomad cannot read the encoding of %s", strings.Join(misencoded, ", ")).
			fix("save it as UTF-8 without a byte order mark, with LF or CRLF line ends")
	case !agent.Client.Enabled:
		return agent, fail("this configuration runs no client").fix("set client { enabled = true }, or %s", wherePath)
	}
	if option := agent.optionBarringDriver(); option != "" {
		return agent, fail("the client's option %q keeps the leaf driver from loading", option).fix("change that list to let leaf through")
	}
	return agent, ok("read %s from %s", plural(len(files), "file"), strings.Join(paths, ", "))
}

func fixForFile(err error, otherwise string) string {
	if errors.Is(err, fs.ErrPermission) {
		return runAsClient
	}
	return otherwise
}

// configFiles lists files in the order that Nomad reads them. It does not
// descend into subdirectories, and skips editors' temporary files.
func configFiles(paths []string) ([]string, error) {
	var files []string
	for _, path := range paths {
		info, err := os.Stat(path)
		if err != nil {
			return nil, err
		}
		if !info.IsDir() {
			files = append(files, path)
			continue
		}
		entries, err := os.ReadDir(path)
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			name := entry.Name()
			if ext := filepath.Ext(name); !entry.IsDir() && (ext == ".hcl" || ext == ".json") && !strings.HasPrefix(name, ".#") {
				files = append(files, filepath.Join(path, name))
			}
		}
	}
	return files, nil
}

func parseAgentFile(text []byte) (parsed agentConfig, syntax *ast.ObjectList, err error) {
	// The parser panics on some malformed input.
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("malformed HCL or JSON (%v)", cause)
		}
	}()
	if err := hcl.Unmarshal(text, &parsed); err != nil {
		return parsed, nil, err
	}
	// Decoding changes the tree that it is given, so this is a second one.
	file, err := hcl.ParseBytes(text)
	if err != nil {
		return parsed, nil, err
	}
	syntax = file.Node.(*ast.ObjectList)
	for _, item := range syntax.Filter("consul").Elem().Items {
		var block consulBlock
		if err := hcl.DecodeObject(&block, item.Val); err != nil {
			return parsed, nil, err
		}
		if block.Name == "" || block.Name == "default" {
			parsed.consul.merge(block)
		}
	}
	return parsed, syntax, nil
}

// readsTheSameToNomad reports whether a file means the same to Nomad, which takes
// its bytes as they are. A byte order mark or UTF-16 stops Nomad, and with bare
// carriage returns its first comment runs to the end of the file.
func readsTheSameToNomad(file string, parsed agentConfig) bool {
	raw, err := os.ReadFile(file)
	if err != nil {
		return false
	}
	literal, _, err := parseAgentFile(raw)
	return err == nil && reflect.DeepEqual(literal, parsed)
}

// merge lets a later file override, as Nomad does. A plugin's config is replaced
// whole, not key by key.
func (a *agentConfig) merge(later agentConfig, file agentFile) {
	a.files = append(a.files, file)
	a.Region = cmp.Or(later.Region, a.Region)
	a.DataDir = cmp.Or(later.DataDir, a.DataDir)
	a.PluginDir = cmp.Or(later.PluginDir, a.PluginDir)
	a.BindAddr = cmp.Or(later.BindAddr, a.BindAddr)
	a.Addresses.HTTP = cmp.Or(later.Addresses.HTTP, a.Addresses.HTTP)
	a.Ports.HTTP = cmp.Or(later.Ports.HTTP, a.Ports.HTTP)
	a.TLS.merge(later.TLS)
	a.consul.merge(later.consul)
	a.Client.Enabled = a.Client.Enabled || later.Client.Enabled
	a.Client.AllocDir = cmp.Or(later.Client.AllocDir, a.Client.AllocDir)
	maps.Copy(a.Client.Options, later.Client.Options)
	for _, block := range later.Plugins {
		block.file = file.path
		i := slices.IndexFunc(a.Plugins, func(earlier *pluginBlock) bool { return earlier.Name == block.Name })
		if i < 0 {
			a.Plugins = append(a.Plugins, block)
		} else {
			a.Plugins[i].merge(*block)
		}
	}
}

func (b *pluginBlock) merge(later pluginBlock) {
	if len(later.Args) > 0 {
		b.Args = later.Args
	}
	if len(later.Config) > 0 {
		if len(b.Config) > 0 {
			b.replaces = b.file
		}
		b.Config, b.file = later.Config, later.file
	}
}

func (b *tlsBlock) merge(later tlsBlock) {
	b.HTTP = b.HTTP || later.HTTP
	b.VerifyHTTPSClient = b.VerifyHTTPSClient || later.VerifyHTTPSClient
	b.CAFile = cmp.Or(later.CAFile, b.CAFile)
	b.CertFile = cmp.Or(later.CertFile, b.CertFile)
	b.KeyFile = cmp.Or(later.KeyFile, b.KeyFile)
}

func (b *consulBlock) merge(later consulBlock) {
	b.Address = cmp.Or(later.Address, b.Address)
	b.SSL = cmp.Or(later.SSL, b.SSL)
	b.CAFile = cmp.Or(later.CAFile, b.CAFile)
	b.CertFile = cmp.Or(later.CertFile, b.CertFile)
	b.KeyFile = cmp.Or(later.KeyFile, b.KeyFile)
	b.ServerServiceName = cmp.Or(later.ServerServiceName, b.ServerServiceName)
}

func (a agentConfig) pluginDir() string { return a.underDataDir(a.PluginDir, "plugins") }
func (a agentConfig) allocDir() string  { return a.underDataDir(a.Client.AllocDir, "alloc") }

func (a agentConfig) underDataDir(set, name string) string {
	if set != "" || a.DataDir == "" {
		return set
	}
	return filepath.Join(a.DataDir, name)
}

// optionBarringDriver returns the option, if any, that excludes the driver.
func (a agentConfig) optionBarringDriver() string {
	allowlist, allowed := "", false
	for _, option := range []string{"driver.denylist", "driver.blacklist", "driver.allowlist", "driver.whitelist"} {
		names := strings.FieldsFunc(a.Client.Options[option], func(r rune) bool { return r == ',' || r == ' ' })
		listed := slices.Contains(names, nomad.DriverName)
		switch denies := option == "driver.denylist" || option == "driver.blacklist"; {
		case denies && listed:
			return option
		case !denies && len(names) > 0:
			allowlist, allowed = option, allowed || listed
		}
	}
	if allowed {
		return ""
	}
	return allowlist
}

func plural(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
