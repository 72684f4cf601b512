# A Nomad client with the leaf driver. Add the plugin block to your own client's
# configuration, and put the nomad-driver-leaf binary in its plugin_dir, which
# is <data_dir>/plugins unless you have set it.

client {
  enabled = true
}

plugin "nomad-driver-leaf" {
  config {
    # A key for each task, and DNS names that stock TLS clients verify. This node
    # must reach the RPC port of Consul's servers. The default, "agent", needs
    # only the local Consul agent.
    issuer = "servers"
  }
}
