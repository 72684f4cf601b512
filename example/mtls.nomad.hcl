# A server and a client that speak mutual TLS with only the driver's files.
# Both read them again on SIGHUP, so a rotation restarts neither.
#
#   sudo go build -o /usr/local/bin/mtls ./example/mtls    # on the Nomad client
#   nomad job run example/mtls.nomad.hcl

variable "program" {
  default = "/usr/local/bin/mtls"
}

job "mtls" {
  datacenters = ["dc1"]

  group "mtls" {
    network {
      port "https" {}
    }

    task "server" {
      driver = "leaf"
      config {
        service     = "web"
        command     = var.program
        args        = ["-listen", "${NOMAD_ADDR_https}", "-peer", "caller"]
        change_mode = "signal"
      }
    }

    task "client" {
      driver = "leaf"
      lifecycle {
        hook    = "poststart"
        sidecar = true
      }
      config {
        service     = "caller"
        command     = var.program
        args        = ["-call", "${NOMAD_ADDR_https}", "-peer", "web"]
        change_mode = "signal"
      }
    }
  }
}
