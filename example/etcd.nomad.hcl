# Three etcd members, which keep their quorum through rotations of the CA. They admit
# only each other as peers, and one service as a client, by the names in their
# certificates. The data is on a host volume named "etcd".
#
# The plugin needs issuer = "servers", and a rule with ip_ranges = ["{own}"].
#
#   nomad job run example/etcd.nomad.hcl    # after you have put your nodes in members

variable "members" {
  type = list(object({ node = string, ip = string, client = number, peer = number }))
  default = [
    { node = "client1", ip = "10.20.0.11", client = 2379, peer = 2380 },
    { node = "client2", ip = "10.20.0.12", client = 2379, peer = 2380 },
    { node = "client3", ip = "10.20.0.13", client = 2379, peer = 2380 },
  ]
}

# Longer than a member needs to stop, start and catch up.
variable "stagger_seconds" {
  default = 30
}

locals {
  cluster = join(",", [for i, m in var.members : "etcd${i}=https://${m.ip}:${m.peer}"])
}

job "etcd" {
  datacenters = ["dc1"]

  dynamic "group" {
    for_each = var.members
    labels   = ["etcd${group.key}"]

    content {
      constraint {
        attribute = "${node.unique.name}"
        value     = group.value.node
      }

      network {
        port "client" { static = group.value.client }
        port "peer" { static = group.value.peer }
      }

      volume "data" {
        type   = "host"
        source = "etcd"
      }

      task "etcd" {
        driver = "leaf"

        volume_mount {
          volume      = "data"
          destination = "/data"
        }

        config {
          service      = "etcd"
          ip_addresses = [group.value.ip]
          command      = "/usr/bin/etcd"
          args = [
            "--name=etcd${group.key}",
            "--data-dir=/data/etcd${group.key}",
            "--initial-cluster=${local.cluster}",
            "--logger=zap",

            "--listen-peer-urls=https://${NOMAD_ADDR_peer}",
            "--initial-advertise-peer-urls=https://${NOMAD_ADDR_peer}",
            "--peer-cert-file=${NOMAD_SECRETS_DIR}/tls/combined.pem",
            "--peer-key-file=${NOMAD_SECRETS_DIR}/tls/combined.pem",
            "--peer-trusted-ca-file=${NOMAD_SECRETS_DIR}/tls/ca.pem",
            "--peer-client-cert-auth",
            "--peer-cert-allowed-hostname=etcd.service.consul",

            "--listen-client-urls=https://${NOMAD_ADDR_client}",
            "--advertise-client-urls=https://${NOMAD_ADDR_client}",
            "--cert-file=${NOMAD_SECRETS_DIR}/tls/combined.pem",
            "--key-file=${NOMAD_SECRETS_DIR}/tls/combined.pem",
            "--trusted-ca-file=${NOMAD_SECRETS_DIR}/tls/ca.pem",
            "--client-cert-auth",
            "--client-cert-allowed-hostname=caller.service.consul",
            "--enable-grpc-gateway=false",
          ]

          # etcd reads its certificate for each handshake, but its roots only once.
          change_mode       = "noop"
          roots_change_mode = "restart"

          # Each group's one allocation has the index 0, so the slot is given.
          stagger      = "${var.stagger_seconds}s"
          stagger_slot = group.key
          splay        = "${var.stagger_seconds * length(var.members)}s"

          reload_check {
            address = "${NOMAD_ADDR_peer}"
          }
        }

        resources {
          memory = 512
        }
      }
    }
  }
}
