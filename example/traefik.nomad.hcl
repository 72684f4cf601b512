# Traefik on port 443, with mutual TLS towards its callers and its backends.
# The plugin needs issuer = "servers" and allow_low_ports = true.
#
# The catalog provider only finds backends. Its connectAware option, which
# watches Consul for a leaf and can keep a restarted Traefik waiting for
# minutes, stays off: the file provider supplies the certificate.
#
# Traefik cannot admit callers by SPIFFE ID, so the certificate of any service
# gets through the handshake. Basic authentication is the second check.
#
#   sudo go build -o /usr/local/bin/mtls ./example/mtls    # the backend
#   nomad var put nomad/jobs/traefik users="$(htpasswd -nB caller)"
#   nomad job run example/traefik.nomad.hcl

variable "traefik" {
  default = "/usr/local/bin/traefik"
}

variable "backend" {
  default = "/usr/local/bin/mtls"
}

variable "consul" {
  default = "127.0.0.1:8500"
}

job "traefik" {
  datacenters = ["dc1"]

  group "traefik" {
    network {
      port "https" {
        static = 443
      }
    }

    task "traefik" {
      driver = "leaf"
      config {
        service = "traefik"
        command = var.traefik
        args = [
          "--global.checkNewVersion=false",
          "--global.sendAnonymousUsage=false",
          "--entryPoints.https.address=${NOMAD_ADDR_https}",
          "--entryPoints.https.http.tls=true",
          "--entryPoints.https.http.middlewares=callers@file",
          "--providers.file.filename=${NOMAD_SECRETS_DIR}/mesh.yml",
          "--providers.consulCatalog.endpoint.address=${var.consul}",
          "--providers.consulCatalog.exposedByDefault=false",
          "--providers.consulCatalog.refreshInterval=3s",
        ]
        change_mode = "signal" # the file provider reads everything again on SIGHUP
      }

      template {
        destination = "secrets/mesh.yml"
        change_mode = "noop" # Traefik watches this file
        data        = <<-EOT
          {{ $tls := printf "%s/tls" (env "NOMAD_SECRETS_DIR") -}}
          tls:
            stores:
              default:
                defaultCertificate:
                  certFile: {{ $tls }}/cert.pem
                  keyFile: {{ $tls }}/key.pem
            options:
              default:
                clientAuth:
                  clientAuthType: RequireAndVerifyClientCert
                  caFiles: [{{ $tls }}/ca.pem]
          http:
            middlewares:
              callers:
                basicAuth:
                  users: [{{ with nomadVar "nomad/jobs/traefik" }}{{ .users.Value | toJSON }}{{ end }}]
            # One transport for each backend, since it holds the name to verify.
            serversTransports:
              shop:
                serverName: shop.service.consul
                rootCAs: [{{ $tls }}/ca.pem]
                certificates:
                  - certFile: {{ $tls }}/cert.pem
                    keyFile: {{ $tls }}/key.pem
        EOT
      }
    }
  }

  group "shop" {
    network {
      port "https" {}
    }

    service {
      name = "shop"
      port = "https"
      tags = [
        "traefik.enable=true",
        "traefik.http.routers.shop.rule=PathPrefix(`/`)",
        "traefik.http.services.shop.loadbalancer.server.scheme=https",
        "traefik.http.services.shop.loadbalancer.serverstransport=shop@file",
      ]
    }

    task "shop" {
      driver = "leaf"
      config {
        service     = "shop"
        command     = var.backend
        args        = ["-listen", "${NOMAD_ADDR_https}", "-peer", "traefik"]
        change_mode = "signal"
      }
    }
  }
}
