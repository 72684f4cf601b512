// Package version reports which build this is.
package version

import (
	"regexp"
	"runtime/debug"
	"strings"
)

const development = "0.1.0-dev"

// version is set by the linker: -X <this package>.version=1.2.3.
var version string

// String returns the version given to the linker, else the module's, else a
// development version. It has no leading "v".
func String() string {
	var module string
	if info, ok := debug.ReadBuildInfo(); ok {
		module = info.Main.Version
	}
	return choose(version, module)
}

// choose skips what is not a semantic version, such as a bare commit hash:
// Nomad's agent does not start with a plugin whose version it cannot parse.
func choose(candidates ...string) string {
	const identifiers = `[0-9A-Za-z-]+(\.[0-9A-Za-z-]+)*`
	semantic := regexp.MustCompile(`^\d+\.\d+\.\d+(-` + identifiers + `)?(\+` + identifiers + `)?$`)
	for _, candidate := range candidates {
		if candidate = strings.TrimPrefix(candidate, "v"); semantic.MatchString(candidate) {
			return candidate
		}
	}
	return development
}
