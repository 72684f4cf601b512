package state

import (
	"testing"
	"time"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/consul/consultest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/identity"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func TestStoredBundleStillServesItsRequestWhateverTheCASigned(t *testing.T) {
	ca, own := consultest.NewCA(t), []string{"web.service.consul"}
	for name, test := range map[string]struct{ want, signed identity.Spec }{
		"a name added":   {identity.Spec{Service: "web"}, identity.Spec{Service: "web", DNSNames: []string{"cn.consul"}}},
		"a name refused": {identity.Spec{Service: "web", DNSNames: own, OptionalNames: own}, identity.Spec{Service: "web"}},
	} {
		bundle, err := identity.Check(ca.Issue(test.signed), ca.Roots(), test.want, time.Now())
		testkit.Must(t, err)
		data, err := encode(&Contents{Current: bundle})
		testkit.Must(t, err)
		stored, err := decode(data)
		testkit.Must(t, err)
		if err := stored.Current.Matches(test.want); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}
