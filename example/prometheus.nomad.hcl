# Prometheus, which scrapes a service of the mesh and serves its own API, both over
# mutual TLS. It verifies its target by name, which needs issuer = "servers".
#
# Prometheus cannot admit callers by SPIFFE ID, so the certificate of any service
# gets through the handshake. Basic authentication is the second check.
#
#   nomad var put nomad/jobs/prometheus hash="$(htpasswd -nB caller | cut -d: -f2)"
#   nomad job run -var target=10.20.0.11:8443 -var service=api example/prometheus.nomad.hcl

variable "target" {
  default = "127.0.0.1:8443"
}

variable "service" {
  default = "api"
}

job "prometheus" {
  datacenters = ["dc1"]

  group "prometheus" {
    network {
      port "https" {}
    }

    ephemeral_disk {
      sticky  = true
      migrate = true
    }

    task "prometheus" {
      driver = "leaf"
      config {
        service = "prometheus"
        command = "/usr/bin/prometheus"
        args = [
          "--config.file=${NOMAD_SECRETS_DIR}/prometheus.yml",
          "--web.config.file=${NOMAD_SECRETS_DIR}/web.yml",
          "--web.listen-address=${NOMAD_ADDR_https}",
          "--storage.tsdb.path=${NOMAD_TASK_DIR}/data",
        ]

        # It reads all the files again for each scrape, and for each caller.
        change_mode = "noop"
        reload_check {
          address = "${NOMAD_ADDR_https}"
        }
      }

      # Prometheus looks for tls/ beside each of these two files.
      template {
        destination = "secrets/prometheus.yml"
        data        = <<-EOT
          scrape_configs:
            - job_name: ${var.service}
              scheme: https
              scrape_interval: 5s
              static_configs:
                - targets: ["${var.target}"]
              tls_config:
                cert_file: tls/combined.pem
                key_file: tls/combined.pem
                ca_file: tls/ca.pem
                server_name: ${var.service}.service.consul
        EOT
      }

      template {
        destination = "secrets/web.yml"
        data        = <<-EOT
          tls_server_config:
            cert_file: tls/combined.pem
            key_file: tls/combined.pem
            client_ca_file: tls/ca.pem
            client_auth_type: RequireAndVerifyClientCert
          basic_auth_users:
            caller: "{{ with nomadVar "nomad/jobs/prometheus" }}{{ .hash }}{{ end }}"
        EOT
      }

      resources {
        memory = 512
      }
    }
  }
}
