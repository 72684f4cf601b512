# A Connect-native service: it is in the mesh without a proxy of its own. Sidecar
# proxies call it, it calls theirs, and it has Consul apply intentions to each
# connection. See example/native.
#
#   sudo go build -o /usr/local/bin/native ./example/native    # on the Nomad client
#   nomad job run example/native.nomad.hcl
#
# To try it, with some HTTP server on port 8080:
#
#   consul connect proxy -service backend -service-addr 127.0.0.1:8080 -listen 127.0.0.1:8443 -register &
#   consul connect proxy -service caller -upstream greeter:9191 &
#   curl 127.0.0.1:9191

variable "program" {
  default = "/usr/local/bin/native"
}

variable "consul" {
  default = "127.0.0.1:8500"
}

job "native" {
  datacenters = ["dc1"]

  group "native" {
    network {
      port "mesh" {}
    }

    service {
      name = "greeter"
      port = "mesh"
      task = "greeter"
      connect {
        native = true
      }
    }

    task "greeter" {
      driver = "leaf"
      config {
        service     = "greeter"
        command     = var.program
        args        = ["-listen", "${NOMAD_ADDR_mesh}", "-upstream", "backend"]
        change_mode = "noop" # it reads the files for each handshake
      }

      env {
        CONSUL_HTTP_ADDR = var.consul
      }
    }
  }
}
