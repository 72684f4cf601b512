# Copy this file into the Nomad client's configuration directory, usually
# /etc/nomad.d, restart the client, and run: nomad-driver-leaf doctor
#
# As it stands, it is enough for a root client beside a local Consul agent.
plugin "nomad-driver-leaf" {
  config {
    # A key for each task, and DNS names in its certificate:
    # issuer = "servers"

    # Prometheus metrics, at /metrics:
    # metrics_address = "127.0.0.1:9464"

    # The plugin does not see Nomad's own consul block. If the agent is not at
    # http://127.0.0.1:8500, or the plugin needs a token:
    # consul {
    #   address    = "https://127.0.0.1:8501"
    #   ca_file    = "/etc/consul.d/consul-agent-ca.pem"
    #   token_file = "/etc/nomad.d/leaf.token"
    # }

    # Let each job have the service of its own name, and no other:
    # require_rule = true
    # allow {
    #   namespace = "default"
    #   job       = "*"
    #   services  = ["{job}"]
    # }
  }
}
