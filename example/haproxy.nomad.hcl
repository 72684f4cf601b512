# HAProxy, admitting one caller by the SPIFFE ID in its certificate.
#
#   nomad job run -var caller=web example/haproxy.nomad.hcl

variable "caller" {
  description = "The Consul service, in this datacenter, that may call"
  default     = "caller"
}

job "haproxy" {
  datacenters = ["dc1"]

  group "haproxy" {
    network {
      port "https" {}
    }

    task "haproxy" {
      driver = "leaf"
      config {
        service       = "edge"
        command       = "/bin/sh"
        args          = ["${NOMAD_TASK_DIR}/start.sh", var.caller]
        change_mode   = "signal"
        change_signal = "SIGUSR2" # makes the master process (-W) reload
      }

      # The caller's ID is ours with another last element. In a certificate it
      # is the byte 0x86, its length, and its text; the length keeps "web" from
      # admitting "web-2".
      template {
        destination = "local/start.sh"
        data        = <<-EOT
          id="$(dirname "$LEAF_SPIFFE_ID")/$1"
          CALLER="$(printf '86%02x' $${#id})$(printf %s "$id" | od -An -v -tx1 | tr -d ' \n')"
          export CALLER
          exec /usr/sbin/haproxy -W -db -f "$NOMAD_TASK_DIR/haproxy.cfg"
        EOT
      }

      template {
        destination = "local/haproxy.cfg"
        data        = <<-EOT
          global
            maxconn 1000

          defaults
            mode http
            timeout connect 5s
            timeout client  30s
            timeout server  30s

          frontend mesh
            bind "$NOMAD_ADDR_https" ssl crt "$LEAF_COMBINED_FILE" ca-file "$LEAF_CA_FILE" verify required

            http-request deny unless { ssl_c_der,hex -i -m sub "$CALLER" }
            # A service that makes its own key could hide those bytes in it. Its
            # certificate would then hold "spiffe://" twice.
            http-request deny if { ssl_c_der,hex -m reg 7370696666653A2F2F.*7370696666653A2F2F }

            # Replace this with your default_backend.
            http-request return status 200 content-type text/plain string "hello from haproxy\n"
        EOT
      }
    }
  }
}
