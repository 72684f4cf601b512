package doctor

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/hashicorp/hcl/hcl/ast"
)

// The keys that some Nomad from 1.3 to 2.0 takes, at the top of a file and in
// the client block. They serve only where no nomad command can be asked.
const (
	agentKeys = `acl addresses advertise audit autopilot bind_addr client consul data_dir datacenter disable_anonymous_signature
		disable_update_check enable_debug enable_syslog eventlog http_api_response_headers keyring leave_on_interrupt
		leave_on_terminate limits log_file log_include_location log_json log_level log_rotate_bytes log_rotate_duration
		log_rotate_max_files name plugin plugin_dir ports region reporting rpc sentinel server syslog_facility telemetry tls ui vault`
	clientKeys = `alloc_dir alloc_mounts_dir artifact bind_wildcard_default_host_network bridge_network_hairpin_mode
		bridge_network_name bridge_network_subnet bridge_network_subnet_ipv6 cgroup_parent chroot_env client_max_port
		client_min_port cni_config_dir cni_path common_plugin_dir cpu_disable_dmidecode cpu_total_compute default_ineligible
		disable_remote_exec disk_free_mb disk_total_mb drain_on_shutdown enabled fingerprint gc_disk_usage_threshold
		gc_inode_usage_threshold gc_interval gc_max_allocs gc_parallel_destroys gc_volumes_on_node_gc host_network host_volume
		host_volume_plugin_dir host_volumes_dir log_file max_dynamic_port max_kill_timeout memory_total_mb meta min_dynamic_port
		network_interface network_speed no_host_uuid node_class node_max_allocs node_pool nomad_service_discovery options
		preferred_address_family reservable_cores reserved server_join servers state_dir stats template users`
)

// checkAgentKeys checks the parts of the files that do not concern the plugin,
// since a mistake there stops the client too. passed is the result so far.
func checkAgentKeys(ctx context.Context, agent agentConfig, paths []string, host Host, passed Result) Result {
	refusal, err := host.NomadValidate(ctx, paths)
	switch {
	case err == nil && refusal != "":
		return fail("nomad config validate refuses it: %s", refusal).fix(correctFile)
	case err == nil:
		return passed
	}
	for _, file := range agent.files {
		if key := unknownAgentKey(file.syntax); key != "" {
			return fail("%s: Nomad has no key %q", file.path, key).
				fix("%s; if a newer Nomad has the key, put that nomad on PATH", correctFile)
		}
	}
	if errors.Is(err, context.DeadlineExceeded) {
		return warn("nomad config validate did not answer in time").fix("run it yourself")
	}
	passed.Detail += "; put nomad on PATH to have all of their keys checked"
	return passed
}

func unknownAgentKey(file *ast.ObjectList) string {
	for _, item := range file.Items {
		if key := keyOf(item); !slices.Contains(strings.Fields(agentKeys), strings.ToLower(key)) {
			return key
		}
	}
	for _, item := range children(file.Filter("client").Items...) {
		if key := keyOf(item); !slices.Contains(strings.Fields(clientKeys), strings.ToLower(key)) {
			return "client." + key
		}
	}
	return ""
}
