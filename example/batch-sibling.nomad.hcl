# A batch job: curl under raw_exec calls the server of exec-sibling.nomad.hcl,
# with a certificate from a task beside it. The job ends when curl does. The
# name reports.service.consul needs issuer = "servers".
#
#   nomad var put nomad/jobs/batch-sibling token=THE_SERVERS_TOKEN
#   nomad job run -var server=HOST:PORT example/batch-sibling.nomad.hcl

variable "server" {
  description = "The address of the reports service"
}

job "batch-sibling" {
  datacenters = ["dc1"]
  type        = "batch"

  group "fetch" {
    task "certs" {
      driver = "leaf"
      lifecycle {
        hook    = "prestart"
        sidecar = true
      }

      config {
        service = "fetcher"
        deliver {
          task        = "curl"
          owner       = "root"
          change_mode = "noop"
        }
      }

      # It runs no process, so it needs next to nothing.
      logs {
        disabled = true
      }
      resources {
        cpu    = 1
        memory = 10
      }
    }

    task "curl" {
      driver = "raw_exec"
      config {
        command = "/usr/bin/curl"
        args = [
          "--silent", "--show-error", "--fail",
          "--cert", "${NOMAD_SECRETS_DIR}/tls/combined.pem",
          "--cacert", "${NOMAD_SECRETS_DIR}/tls/ca.pem",
          "--header", "@${NOMAD_SECRETS_DIR}/header",
          "--connect-to", "::${var.server}",
          "https://reports.service.consul",
        ]
      }

      template {
        destination = "secrets/header"
        data        = "Authorization: Bearer {{ with nomadVar \"nomad/jobs/batch-sibling\" }}{{ .token }}{{ end }}"
      }
    }
  }
}
