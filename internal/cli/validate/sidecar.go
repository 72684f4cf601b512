package validate

import (
	"cmp"
	"strconv"

	consul "github.com/hashicorp/consul/api"
	"github.com/hashicorp/nomad/api"
)

// withSidecars returns a group's tasks, and those that Nomad adds for its services.
func withSidecars(group *api.TaskGroup) []*api.Task {
	tasks := withoutNil(group.Tasks)
	for _, service := range withoutNil(group.Services) {
		if service.Connect == nil || service.Connect.SidecarService == nil && service.Connect.Gateway == nil {
			continue
		}
		sidecar := valueOr(service.Connect.SidecarTask, api.SidecarTask{})
		name := "connect-proxy-" + service.Name
		if kind := gatewayKind(service.Connect.Gateway); kind != "" {
			name = "connect-" + kind + "-" + service.Name
		}
		tasks = append(tasks, &api.Task{
			Name: cmp.Or(sidecar.Name, name), Driver: sidecar.Driver, User: sidecar.User, Config: sidecar.Config, Env: sidecar.Env,
			Meta: sidecar.Meta, Resources: sidecar.Resources, VolumeMounts: sidecar.VolumeMounts,
			Lifecycle: &api.TaskLifecycle{Hook: api.TaskLifecycleHookPrestart, Sidecar: true},
		})
	}
	return tasks
}

func gatewayKind(gateway *api.ConsulGateway) string {
	switch {
	case gateway == nil:
		return ""
	case gateway.Ingress != nil:
		return "ingress"
	case gateway.Terminating != nil:
		return "terminating"
	default:
		return "mesh"
	}
}

// registrations returns the sidecars and gateways that Nomad would register for a group.
// known is false if the name of one depends on the node.
func (v *variables) registrations(group *api.TaskGroup) (services []consul.AgentService, known bool) {
	known = true
	for _, service := range withoutNil(group.Services) {
		switch connect := valueOr(service.Connect, api.ConsulConnect{}); {
		case connect.Gateway != nil:
			services = append(services, consul.AgentService{Kind: consul.ServiceKind(gatewayKind(connect.Gateway) + "-gateway")})
		case connect.SidecarService != nil:
			name, nameKnown, _ := v.expand(service.Name)
			known = known && nameKnown && name != ""
			proxy := v.proxy(service.PortLabel, valueOr(connect.SidecarService.Proxy, api.ConsulProxy{}))
			proxy.DestinationServiceName = name
			services = append(services, consul.AgentService{Kind: consul.ServiceKindConnectProxy, Port: v.newPort("the sidecar's port"), Proxy: proxy})
		}
	}
	return services, known
}

func (v *variables) proxy(servicePort string, block api.ConsulProxy) *consul.AgentServiceConnectProxyConfig {
	number, _ := strconv.Atoi(servicePort) // otherwise it is a label
	proxy := &consul.AgentServiceConnectProxyConfig{
		LocalServiceAddress: v.knownOr(block.LocalServiceAddress, ""), Config: v.knownKeys(block.Config),
		LocalServicePort: cmp.Or(block.LocalServicePort, number, v.ports[portLabel(servicePort)].host),
	}
	if block.TransparentProxy != nil {
		proxy.Mode = consul.ProxyModeTransparent
	}
	for _, path := range withoutNil(valueOr(block.Expose, api.ConsulExposeConfig{}).Paths) {
		proxy.Expose.Paths = append(proxy.Expose.Paths, consul.ExposePath{
			Path: v.knownOr(path.Path, "/"+marker), Protocol: path.Protocol, LocalPathPort: path.LocalPathPort,
			ListenerPort: cmp.Or(v.ports[portLabel(path.ListenerPort)].inside, v.newPort(path.ListenerPort)),
		})
	}
	for _, u := range withoutNil(block.Upstreams) {
		proxy.Upstreams = append(proxy.Upstreams, consul.Upstream{
			DestinationType: consul.UpstreamDestType(u.DestinationType), DestinationName: v.knownOr(u.DestinationName, marker),
			DestinationNamespace: v.knownOr(u.DestinationNamespace, ""), DestinationPartition: v.knownOr(u.DestinationPartition, ""),
			DestinationPeer: v.knownOr(u.DestinationPeer, ""), Datacenter: v.knownOr(u.Datacenter, ""), Config: v.knownKeys(u.Config),
			LocalBindAddress: v.knownOr(u.LocalBindAddress, hostIP), LocalBindPort: u.LocalBindPort, LocalBindSocketMode: u.LocalBindSocketMode,
			LocalBindSocketPath: v.knownOr(u.LocalBindSocketPath, "alloc/tmp/"+strconv.Itoa(v.newPort(u.LocalBindSocketPath))),
		})
	}
	return proxy
}

func (v *variables) knownOr(text, fallback string) string {
	if expanded, known, _ := v.expand(text); known {
		return expanded
	}
	return fallback
}

// knownKeys empties the keys of a proxy's free-form config that depend on the node.
func (v *variables) knownKeys(config map[string]any) map[string]any {
	known := map[string]any{}
	for key, value := range config {
		if text, isText := value.(string); isText {
			value = v.knownOr(text, "")
		}
		known[key] = value
	}
	return known
}
