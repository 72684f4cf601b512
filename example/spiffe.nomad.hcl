# A server and a client that take their identities from the SPIFFE Workload API,
# and admit only each other. A rotation needs no signal and no restart.
#
#   sudo go build -o /usr/local/bin/spiffe ./example/spiffe    # on the Nomad client
#   nomad job run example/spiffe.nomad.hcl

variable "program" {
  default = "/usr/local/bin/spiffe"
}

variable "every" {
  default = "1s"
}

job "spiffe" {
  datacenters = ["dc1"]

  group "spiffe" {
    network {
      port "https" {}
    }

    task "server" {
      driver = "leaf"
      config {
        service      = "web"
        command      = var.program
        args         = ["-listen", "${NOMAD_ADDR_https}", "-peer", "caller"]
        workload_api = true
      }
    }

    task "client" {
      driver = "leaf"
      lifecycle {
        hook    = "poststart"
        sidecar = true
      }
      config {
        service      = "caller"
        command      = var.program
        args         = ["-call", "${NOMAD_ADDR_https}", "-peer", "web", "-every", var.every]
        workload_api = true
      }
    }
  }
}
