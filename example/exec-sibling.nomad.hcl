# nginx under Nomad's exec driver, as nobody, with its certificate from a task
# beside it.
#
# nginx has no variable for a client's SPIFFE ID, so the certificate of any
# service gets through the handshake. A shared token is the second check.
#
#   nomad var put nomad/jobs/exec-sibling token="$(openssl rand -hex 16)"
#   nomad job run example/exec-sibling.nomad.hcl

job "exec-sibling" {
  datacenters = ["dc1"]

  group "reports" {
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
        service = "reports"
        deliver {
          task        = "nginx"
          owner       = "nobody"
          change_mode = "signal"
          reload_check {
            address = "${NOMAD_ADDR_https}"
          }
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
      driver = "exec"
      user   = "nobody"
      config {
        command = "/usr/sbin/nginx"
        args    = ["-e", "stderr", "-p", "/local", "-c", "/secrets/nginx.conf"]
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
                if ($http_authorization != "Bearer {{ with nomadVar "nomad/jobs/exec-sibling" }}{{ .token }}{{ end }}") {
                  return 403;
                }
                return 200 "hello from exec\n";
              }
            }
          }
        EOT
      }
    }
  }
}
