package rotate

import (
	"fmt"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
)

// NamesWarning returns the event for a set that lacks its automatic names. It is
// empty if previous, which may be nil, lacked them too.
func NamesWarning(previous, bundle *identity.Bundle) string {
	missing := bundle.MissingNames()
	if len(missing) == 0 || previous != nil && len(previous.MissingNames()) > 0 {
		return ""
	}
	return fmt.Sprintf("Consul's CA refused the automatic DNS names %q, so the certificate lacks them; "+
		"allow them in the CA if clients verify this service by host name", missing)
}
