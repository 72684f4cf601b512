# Redis that requires a mesh certificate. It ignores SIGHUP, so a script reloads it.
#
# Redis cannot read a SPIFFE ID, so the certificate of any service gets through
# the handshake. A password is the second check.
#
#   nomad var put nomad/jobs/redis password="$(openssl rand -hex 16)"
#   nomad job run example/redis.nomad.hcl

job "redis" {
  datacenters = ["dc1"]

  group "redis" {
    network {
      port "db" {}
    }

    # The data follows the job through updates, and to another node.
    ephemeral_disk {
      sticky  = true
      migrate = true
    }

    task "redis" {
      driver = "leaf"
      config {
        service = "cache"
        command = "/usr/bin/redis-server"
        args    = ["${NOMAD_SECRETS_DIR}/redis.conf"]

        # Setting one TLS option makes Redis read all three files again. The
        # script uses a Unix socket, which works even after the loaded
        # certificate has expired. With -e, a refusal fails the script.
        change_mode = "script"
        change_script {
          command = "/usr/bin/redis-cli"
          args    = ["-e", "-s", "/tmp/redis.sock", "config", "set", "tls-cert-file", "${NOMAD_SECRETS_DIR}/tls/cert.pem"]
        }
      }

      # The sandbox gives the task a /tmp of its own.
      template {
        destination = "secrets/redis.conf"
        data        = <<-EOT
          bind             {{ env "NOMAD_IP_db" }}
          port             0
          tls-port         {{ env "NOMAD_PORT_db" }}
          tls-cert-file    {{ env "NOMAD_SECRETS_DIR" }}/tls/cert.pem
          tls-key-file     {{ env "NOMAD_SECRETS_DIR" }}/tls/key.pem
          tls-ca-cert-file {{ env "NOMAD_SECRETS_DIR" }}/tls/ca.pem
          tls-auth-clients yes
          unixsocket       /tmp/redis.sock
          unixsocketperm   600
          dir              {{ env "NOMAD_ALLOC_DIR" }}/data
          appendonly       yes
          requirepass      {{ with nomadVar "nomad/jobs/redis" }}{{ .password.Value | toJSON }}{{ end }}
        EOT
      }

      template {
        destination = "secrets/env"
        env         = true
        data        = "REDISCLI_AUTH={{ with nomadVar \"nomad/jobs/redis\" }}{{ .password.Value | toJSON }}{{ end }}"
      }
    }
  }
}
