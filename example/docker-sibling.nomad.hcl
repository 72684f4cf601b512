# nginx in Docker, as uid 999, with its certificate from a task beside it. The
# container needs no volume: Nomad mounts its secrets directory at /secrets.
#
# nginx has no variable for a client's SPIFFE ID, so the certificate of any
# service gets through the handshake. A shared token is the second check.
#
#   nomad var put nomad/jobs/docker-sibling token="$(openssl rand -hex 16)"
#   nomad job run example/docker-sibling.nomad.hcl

variable "image" {
  default = "nginx:stable"
}

job "docker-sibling" {
  datacenters = ["dc1"]

  group "site" {
    network {
      port "https" {}
    }

    task "certs" {
      driver = "leaf"
      lifecycle {
        hook    = "prestart"
        sidecar = true
      }

      config {
        service = "site"
        deliver {
          task        = "nginx"
          owner       = "999:999" # numbers, since names would be the host's
          change_mode = "signal"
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

    task "nginx" {
      driver = "docker"
      user   = "999:999"
      config {
        image        = var.image
        network_mode = "host"
        entrypoint   = ["/usr/sbin/nginx"]
        args         = ["-e", "stderr", "-p", "/local", "-c", "/secrets/nginx.conf"]
      }

      template {
        destination = "secrets/nginx.conf"
        data        = <<-EOT
          daemon off;
          pid nginx.pid;
          error_log stderr;
          events {}
          http {
            access_log            off;
            client_body_temp_path body;
            proxy_temp_path       proxy;
            fastcgi_temp_path     fastcgi;
            uwsgi_temp_path       uwsgi;
            scgi_temp_path        scgi;

            server {
              listen {{ env "NOMAD_ADDR_https" }} ssl;
              ssl_certificate        /secrets/tls/cert.pem;
              ssl_certificate_key    /secrets/tls/key.pem;
              ssl_client_certificate /secrets/tls/ca.pem;
              ssl_verify_client      on;
              ssl_verify_depth       3;

              location / {
                if ($http_authorization != "Bearer {{ with nomadVar "nomad/jobs/docker-sibling" }}{{ .token }}{{ end }}") {
                  return 403;
                }
                return 200 "hello from docker\n";
              }
            }
          }
        EOT
      }
    }
  }
}
