# A usual Consul Connect job, with the leaf driver in Envoy's place. Without its
# sidecar_task blocks and its constraint, it runs with Envoy.
#
#   sudo go build -o /usr/local/bin/plain ./example/plain    # on the Nomad client
#   consul intention create -allow frontend backend
#   nomad job run example/sidecar.nomad.hcl

variable "program" {
  default = "/usr/local/bin/plain"
}

# The programs may run under any driver.
variable "driver" {
  default = "exec"
}

job "sidecar" {
  datacenters = ["dc1"]

  constraint {
    attribute = "${attr.driver.leaf.proxy}"
    value     = "true"
  }

  group "backend" {
    network {
      mode = "bridge"
    }

    # Callers learn that an instance is going before its program stops.
    shutdown_delay = "5s"

    service {
      name = "backend"
      port = "8080"
      connect {
        sidecar_service {}
        sidecar_task {
          driver = "leaf"
          config {
            service = "backend"
            proxy {}
          }
          resources {
            cpu    = 50
            memory = 32
          }
        }
      }
    }

    task "backend" {
      driver = var.driver
      config {
        command = var.program
        args    = ["-name", "backend", "-listen", "127.0.0.1:8080"]
      }
    }
  }

  group "frontend" {
    network {
      mode = "bridge"
    }

    service {
      name = "frontend"
      connect {
        sidecar_service {
          proxy {
            upstreams {
              destination_name = "backend"
              local_bind_port  = 9000
            }
          }
        }
        sidecar_task {
          driver = "leaf"
          config {
            service = "frontend"
            proxy {}
          }
          resources {
            cpu    = 50
            memory = 32
          }
        }
      }
    }

    task "frontend" {
      driver = var.driver
      config {
        command = var.program
        args    = ["-call", "${NOMAD_UPSTREAM_ADDR_backend}"]
      }
    }
  }
}
