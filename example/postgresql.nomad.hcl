# PostgreSQL that requires a mesh certificate, and psql with sslmode=verify-full.
# The name db.service.consul needs issuer = "servers". The data is on a host volume
# named "postgresql", which is an empty directory at first.
#
# PostgreSQL cannot read a SPIFFE ID, so the certificate of any service gets
# through the handshake. A SCRAM password is the second check.
#
#   nomad var put nomad/jobs/postgresql password="$(openssl rand -hex 16)"
#   nomad job run example/postgresql.nomad.hcl

variable "bin_dir" {
  default = "/usr/lib/postgresql/15/bin"
}

job "postgresql" {
  datacenters = ["dc1"]

  group "postgresql" {
    network {
      port "db" {}
    }

    volume "data" {
      type   = "host"
      source = "postgresql"
    }

    task "server" {
      driver = "leaf"

      # Each allocation has a new user, and each user finds the volume its own.
      volume_mount {
        volume      = "data"
        destination = "/data"
      }

      # PostgreSQL refuses a key that is not its own with mode 0600. Both are
      # the driver's defaults.
      config {
        service     = "db"
        command     = "/bin/sh"
        args        = ["${NOMAD_TASK_DIR}/start.sh", var.bin_dir]
        change_mode = "signal"
      }

      # Not the top of the volume, where a disk of its own has lost+found.
      env {
        PGDATA = "/data/postgresql"
      }

      template {
        destination = "local/start.sh"
        data        = <<-EOT
          set -e
          [ -e "$PGDATA/PG_VERSION" ] ||
            "$1/initdb" --username postgres --pwfile "$NOMAD_SECRETS_DIR/password" --auth scram-sha-256
          exec "$1/postgres" -h "$NOMAD_IP_db" -p "$NOMAD_PORT_db" -k "" \
            -c hba_file="$NOMAD_TASK_DIR/pg_hba.conf" \
            -c ssl=on \
            -c ssl_cert_file="$LEAF_CERT_FILE" \
            -c ssl_key_file="$LEAF_KEY_FILE" \
            -c ssl_ca_file="$LEAF_CA_FILE"
        EOT
      }

      template {
        destination = "local/pg_hba.conf"
        data        = "hostssl all all all scram-sha-256 clientcert=verify-ca\n"
      }

      template {
        destination = "secrets/password"
        perms       = "0600"
        change_mode = "noop"
        data        = "{{ with nomadVar \"nomad/jobs/postgresql\" }}{{ .password }}{{ end }}"
      }

      resources {
        memory = 512
      }
    }

    task "client" {
      driver = "leaf"
      lifecycle {
        hook    = "poststart"
        sidecar = true
      }

      # libpq reads the files for each connection, so it needs no reload.
      config {
        service = "app"
        command = "/bin/sh"
        args = ["-c", <<-EOT
          while sleep 3; do
            ${var.bin_dir}/psql -Atc "select 'connected with serial ' || client_serial from pg_stat_ssl where pid = pg_backend_pid()"
          done
        EOT
        ]
        change_mode = "noop"
      }

      # With Consul's DNS on the node, PGHOSTADDR is not needed.
      env {
        PGHOST        = "db.service.consul"
        PGHOSTADDR    = "${NOMAD_IP_db}"
        PGPORT        = "${NOMAD_PORT_db}"
        PGUSER        = "postgres"
        PGSSLMODE     = "verify-full"
        PGSSLCERT     = "${NOMAD_SECRETS_DIR}/tls/cert.pem"
        PGSSLKEY      = "${NOMAD_SECRETS_DIR}/tls/key.pem"
        PGSSLROOTCERT = "${NOMAD_SECRETS_DIR}/tls/ca.pem"
      }

      template {
        destination = "secrets/env"
        env         = true
        data        = "PGPASSWORD={{ with nomadVar \"nomad/jobs/postgresql\" }}{{ .password.Value | toJSON }}{{ end }}"
      }
    }
  }
}
