# nginx as a server that requires a mesh certificate, and as a client that
# verifies its upstream by name. The name needs issuer = "servers".
#
# nginx has no variable for a client's SPIFFE ID, so the certificate of any
# service gets through the handshake. A shared token is the second check.
#
#   nomad var put nomad/jobs/nginx token="$(openssl rand -hex 16)"
#   nomad job run example/nginx.nomad.hcl

locals {
  # The sandbox lets nginx write only in the task's own directories.
  preamble = <<-EOT
    daemon off;
    pid nginx.pid;
    error_log stderr;
    events {}
    http {
      access_log            /dev/stdout;
      client_body_temp_path body;
      proxy_temp_path       proxy;
      fastcgi_temp_path     fastcgi;
      uwsgi_temp_path       uwsgi;
      scgi_temp_path        scgi;
      include               site.conf;
    }
  EOT
}

job "nginx" {
  datacenters = ["dc1"]

  group "nginx" {
    network {
      port "https" {}
      port "egress" {}
    }

    task "server" {
      driver = "leaf"
      config {
        service     = "api"
        command     = "/usr/sbin/nginx"
        args        = ["-e", "stderr", "-p", "${NOMAD_TASK_DIR}", "-c", "${NOMAD_SECRETS_DIR}/nginx.conf"]
        change_mode = "signal"

        # nginx keeps its old certificate if it cannot reload, and only logs that.
        reload_check {
          address = "${NOMAD_ADDR_https}"
        }
      }

      # Consul's HTTP check has no certificate to present. A script runs inside the
      # task, so it has the task's own, and reads it anew each time.
      service {
        name = "api"
        port = "https"
        check {
          type     = "script"
          command  = "/bin/sh"
          interval = "5s"
          timeout  = "3s"
          args = ["-c", <<-EOT
            curl -fsS --max-time 2 --cert "$LEAF_COMBINED_FILE" --cacert "$LEAF_CA_FILE" \
              --connect-to "::$NOMAD_ADDR_https" https://api.service.consul/health || exit 2
          EOT
          ]
        }
      }

      template {
        destination = "secrets/nginx.conf"
        data        = local.preamble
      }

      # nginx looks for tls/ beside its configuration.
      template {
        destination = "secrets/site.conf"
        data        = <<-EOT
          server {
            listen {{ env "NOMAD_ADDR_https" }} ssl;
            ssl_certificate        tls/cert.pem;
            ssl_certificate_key    tls/key.pem;
            ssl_client_certificate tls/ca.pem;
            ssl_verify_client      on;
            ssl_verify_depth       3;

            location = /health {
              return 200 "healthy\n";
            }

            location / {
              if ($http_authorization != "Bearer {{ with nomadVar "nomad/jobs/nginx" }}{{ .token }}{{ end }}") {
                return 403;
              }
              return 200 "hello from nginx to serial $ssl_client_serial\n";
            }
          }
        EOT
      }
    }

    # Turns plain HTTP into mutual TLS. Whatever can reach its port speaks as
    # "web", so it listens on loopback; give the group a bridge network to keep
    # that loopback to itself.
    task "client" {
      driver = "leaf"
      config {
        service     = "web"
        command     = "/usr/sbin/nginx"
        args        = ["-e", "stderr", "-p", "${NOMAD_TASK_DIR}", "-c", "${NOMAD_SECRETS_DIR}/nginx.conf"]
        change_mode = "signal"
      }

      template {
        destination = "secrets/nginx.conf"
        data        = local.preamble
      }

      template {
        destination = "secrets/site.conf"
        data        = <<-EOT
          server {
            listen 127.0.0.1:{{ env "NOMAD_PORT_egress" }};

            location / {
              proxy_pass                    https://{{ env "NOMAD_ADDR_https" }};
              proxy_ssl_certificate         tls/cert.pem;
              proxy_ssl_certificate_key     tls/key.pem;
              proxy_ssl_trusted_certificate tls/ca.pem;
              proxy_ssl_verify              on;
              proxy_ssl_verify_depth        3;
              proxy_ssl_name                api.service.consul;
              proxy_set_header              Authorization "Bearer {{ with nomadVar "nomad/jobs/nginx" }}{{ .token }}{{ end }}";
            }
          }
        EOT
      }
    }
  }
}
