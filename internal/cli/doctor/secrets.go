package doctor

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/errfix"
)

func (c *checker) checkEnvironment(context.Context) Result {
	client := c.running.environment()
	env, doubt := c.plugin.Environment, "if it has this shell's variables, "
	if client != nil {
		env, doubt = *client, ""
	}
	if err := env.TokenWarning(); err != nil {
		problem, fix := errfix.Split(err)
		return warn("%s%s", doubt, problem).fix("%s", fix)
	}
	if client == nil {
		return skip("needs the running plugin")
	}
	return ok("the Nomad client's environment holds no Consul or Nomad token")
}

// checkSecretFiles lets a group read them, since that is how people share one
// with an agent. A file that is missing fails the check that uses it.
func (c *checker) checkSecretFiles(context.Context) Result {
	paths := c.plugin.SecretFiles()
	if c.plugin.Consul.Token != "" && !c.plugin.Environment.SuppliesConsulToken {
		paths = append(paths, c.agent.block().file)
	}
	slices.Sort(paths)
	var closed, open, modes []string
	for _, path := range slices.Compact(paths) {
		switch info, err := os.Stat(path); {
		case err != nil:
		case info.Mode()&0o006 == 0:
			closed = append(closed, path)
		default:
			open = append(open, path)
			modes = append(modes, fmt.Sprintf("%s has mode %04o", path, info.Mode().Perm()))
		}
	}
	switch {
	case len(open) > 0:
		return warn("other users can read or change a token or a key: %s", strings.Join(modes, ", ")).fix("chmod 0600 %s", strings.Join(open, " "))
	case len(closed) == 0:
		return skip("no file holds a token or a key of the plugin's")
	}
	return ok("other users cannot read %s", strings.Join(closed, ", "))
}
