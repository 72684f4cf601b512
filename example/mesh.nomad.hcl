# Two plain TCP programs on the host's network, each with a proxy of its own. They
# talk through mutual TLS, for as long as Consul's intentions allow it.
#
#   sudo go build -o /usr/local/bin/plain ./example/plain    # on the Nomad client
#   consul intention create -allow visitor greeter
#   nomad job run example/mesh.nomad.hcl

variable "program" {
  default = "/usr/local/bin/plain"
}

# Where tasks get no dynamic user, name the user that they run as, such as "nobody".
variable "users" {
  type    = list(string)
  default = []
}

job "mesh" {
  datacenters = ["dc1"]

  constraint {
    attribute = "${attr.driver.leaf.proxy}"
    value     = "true"
  }

  group "greeter" {
    network {
      port "mesh" {}
      port "plain" {}
    }

    # Callers learn that an instance is going before it stops.
    shutdown_delay = "5s"

    # Under ACLs, Nomad gives the task this service's token.
    service {
      name = "greeter"
      port = "mesh"
      task = "greeter"
      connect {
        native = true
      }
      check {
        type     = "tcp"
        interval = "2s"
        timeout  = "1s"
      }
    }

    task "greeter" {
      driver = "leaf"
      config {
        service = "greeter"
        command = var.program
        args    = ["-name", "greeter", "-listen", "127.0.0.1:${NOMAD_PORT_plain}"]
        proxy {
          inbound {
            listen = "${NOMAD_PORT_mesh}"
            to     = "${NOMAD_PORT_plain}"
          }
        }
      }
      resources {
        memory = 64
      }
    }
  }

  group "visitor" {
    network {
      port "greeter" {}
    }

    # It takes no calls, so it is not registered. Under ACLs it needs a token of its
    # own or a rule, as any leaf task does: see docs/acl.md.
    task "visitor" {
      driver = "leaf"
      config {
        service = "visitor"
        command = var.program
        args    = ["-call", "127.0.0.1:${NOMAD_PORT_greeter}"]
        proxy {
          upstream {
            service = "greeter"
            listen  = "${NOMAD_PORT_greeter}"
            users   = var.users
          }
        }
      }
      resources {
        memory = 64
      }
    }
  }
}
