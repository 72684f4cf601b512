package consultest

import (
	"errors"
	"net/http"
	"net/netip"
	"slices"

	"github.com/hashicorp/consul/api"
)

// AddMember lists a member, or replaces the one of that name.
func (a *Agent) AddMember(member api.AgentMember) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.members = append(slices.DeleteFunc(a.members, func(m api.AgentMember) bool { return m.Name == member.Name }), member)
}

// Register adds an instance of a service to the catalog.
func (a *Agent) Register(instance api.CatalogService) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.catalog = append(a.catalog, instance)
}

// RegisterNomad lists a Nomad server's RPC address as the server itself would.
func (a *Agent) RegisterNomad(address string) {
	rpc := netip.MustParseAddrPort(address)
	a.Register(api.CatalogService{
		ServiceName: "nomad", ServiceID: "_nomad-server-" + address, ServiceTags: []string{"rpc"},
		ServiceAddress: rpc.Addr().String(), ServicePort: int(rpc.Port()),
	})
}

func (a *Agent) serveMembers(w http.ResponseWriter, r *http.Request) {
	a.mu.Lock()
	defer a.mu.Unlock()
	writeFiltered(w, a.members, a.authorize(tokenOf(r), ""))
}

func (a *Agent) serveCatalog(w http.ResponseWriter, r *http.Request) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if err := a.faults.readError(r); err != nil {
		writeError(w, err)
		return
	}
	tag := r.URL.Query().Get("tag")
	instances := slices.DeleteFunc(slices.Clone(a.catalog), func(s api.CatalogService) bool {
		return s.ServiceName != r.PathValue("service") || tag != "" && !slices.Contains(s.ServiceTags, tag)
	})
	writeFiltered(w, instances, a.authorize(tokenOf(r), ""))
}

// writeFiltered gives a token that lacks the rights an empty list, not an error.
func writeFiltered[T any](w http.ResponseWriter, list []T, refusal error) {
	switch {
	case errors.Is(refusal, errUnknownToken):
		writeError(w, refusal)
	case refusal != nil, len(list) == 0:
		writeJSON(w, 1, []T{}, "")
	default:
		writeJSON(w, 1, list, "")
	}
}
