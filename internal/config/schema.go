// Package config checks the plugin's and a task's configuration and applies
// the defaults. It accepts values as people type them, refuses a key that
// would have no effect, and names the key and the fix in each error. Decoding
// reads no file and contacts nothing.
package config

// Limits on the length of lists, well above real use.
const (
	maxNames      = 100 // DNS names, and again addresses, in one certificate
	maxDeliveries = 32
	maxArgs       = 4096
	maxRules      = 1000
	maxEntries    = 256 // any other list
)

// Kind is the shape of a key's value.
type Kind string

// The kinds of key.
const (
	// Text also takes a number or a boolean, as HCL converts them.
	Text Kind = "text"
	Flag Kind = "flag"
	// List holds text. One value without brackets counts as a list of one.
	List Kind = "list"
	// StrictList needs its brackets. It is the only list that Blocks may hold:
	// Nomad crashes on repeated blocks whose values differ in type.
	StrictList Kind = "strict list"
	// Map is a block whose keys the decoder checks. It may be written with "=".
	Map Kind = "map"
	// Block may appear once, Blocks up to the key's limit.
	Block  Kind = "block"
	Blocks Kind = "blocks"
)

// Key describes one attribute or block. None is required or has a default at
// this level: the decoder must see what was left out, and it explains a
// missing key better than Nomad can.
type Key struct {
	Name string
	Kind Kind
	// Limit is the greatest length of a list or of Blocks.
	Limit int
	// Keys are those inside a block.
	Keys Schema
}

// Schema lists the keys of one block.
type Schema []Key

// TaskSchema describes a job's config block.
//
// It may only grow. Nomad checks running tasks against it after a client
// restart, and kills those that no longer fit.
func TaskSchema() Schema {
	return Schema{
		{Name: "service", Kind: Text},
		{Name: "command", Kind: Text},
		{Name: "args", Kind: List, Limit: maxArgs},
		{Name: "work_dir", Kind: Text},
		{Name: "unveil", Kind: List, Limit: maxEntries},
		{Name: "ulimit", Kind: Map},
		{Name: "pids_limit", Kind: Text},
		{Name: "change_mode", Kind: Text},
		{Name: "change_signal", Kind: Text},
		{Name: "change_script", Kind: Block, Keys: Schema{
			{Name: "command", Kind: Text},
			{Name: "args", Kind: List, Limit: maxArgs},
			{Name: "timeout", Kind: Text},
		}},
		{Name: "restart_signal", Kind: Text},
		{Name: "restart_timeout", Kind: Text},
		{Name: "roots_change_mode", Kind: Text},
		{Name: "splay", Kind: Text},
		{Name: "stagger", Kind: Text},
		{Name: "stagger_slot", Kind: Text},
		{Name: "reload_check", Kind: Block, Keys: texts("address", "timeout")},
		{Name: "dns_names", Kind: List, Limit: maxNames},
		{Name: "ip_addresses", Kind: List, Limit: maxNames},
		{Name: "key_type", Kind: Text},
		{Name: "key_perms", Kind: Text},
		{Name: "pkcs12", Kind: Block, Keys: texts("password")},
		{Name: "workload_api", Kind: Flag},
		{Name: "deliver", Kind: Blocks, Limit: maxDeliveries, Keys: append(
			texts("task", "owner", "change_mode", "roots_change_mode", "change_signal"),
			Key{Name: "reload_check", Kind: Block, Keys: texts("address", "timeout")},
			Key{Name: "workload_api", Kind: Flag},
		)},
		{Name: "proxy", Kind: Block, Keys: proxySchema()},
	}
}

// PluginSchema describes the config block of the client's plugin block.
func PluginSchema() Schema {
	return Schema{
		{Name: "issuer", Kind: Text},
		{Name: "start_timeout", Kind: Text},
		{Name: "rotation_window", Kind: Text},
		{Name: "state_dir", Kind: Text},
		{Name: "allow_commands", Kind: Flag},
		{Name: "allow_proxy", Kind: Flag},
		{Name: "default_intention_policy", Kind: Text},
		{Name: "allow_users", Kind: List, Limit: maxEntries},
		{Name: "allow_low_ports", Kind: Flag},
		{Name: "sandbox", Kind: Text},
		{Name: "unveil_paths", Kind: List, Limit: maxEntries},
		{Name: "unveil_by_task", Kind: Flag},
		{Name: "allow", Kind: Blocks, Limit: maxRules, Keys: Schema{
			{Name: "namespace", Kind: Text},
			{Name: "job", Kind: Text},
			{Name: "services", Kind: StrictList, Limit: maxEntries},
			{Name: "dns_names", Kind: StrictList, Limit: maxEntries},
			{Name: "ip_ranges", Kind: StrictList, Limit: maxEntries},
			{Name: "users", Kind: StrictList, Limit: maxEntries},
			{Name: "unveil", Kind: StrictList, Limit: maxEntries},
		}},
		{Name: "require_rule", Kind: Flag},
		{Name: "metrics_address", Kind: Text},
		{Name: "consul", Kind: Block, Keys: append(
			texts("address", "token", "token_file", "ca_file", "cert_file", "key_file", "tls_server_name"),
			Key{Name: "servers", Kind: List, Limit: maxEntries},
			Key{Name: "transport", Kind: Text},
			Key{Name: "domain", Kind: Text},
			Key{Name: "server_tls", Kind: Block, Keys: texts("ca_file", "cert_file", "key_file", "server_name")},
		)},
		{Name: "nomad", Kind: Block, Keys: append(
			texts("address", "token_file", "ca_file", "cert_file", "key_file", "tls_server_name"),
			Key{Name: "rejoin", Kind: Flag},
			Key{Name: "server_service_name", Kind: Text},
		)},
	}
}

func texts(names ...string) Schema {
	schema := make(Schema, len(names))
	for i, name := range names {
		schema[i] = Key{Name: name, Kind: Text}
	}
	return schema
}

// Flatten returns every key at any depth, named by its path, such as
// consul.server_tls.ca_file.
func (s Schema) Flatten() []Key {
	var keys []Key
	for _, key := range s {
		keys = append(keys, key)
		for _, inner := range key.Keys.Flatten() {
			inner.Name = key.Name + "." + inner.Name
			keys = append(keys, inner)
		}
	}
	return keys
}
