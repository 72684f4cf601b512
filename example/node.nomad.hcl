# A Node.js server that admits one caller by its SPIFFE ID, and takes new files on
# SIGHUP. It needs only the standard library.
#
#   nomad job run example/node.nomad.hcl

job "node" {
  datacenters = ["dc1"]

  group "node" {
    network {
      port "https" {}
    }

    task "server" {
      driver = "leaf"
      config {
        service     = "search"
        command     = "/usr/bin/node"
        args        = ["${NOMAD_TASK_DIR}/server.cjs", "caller"]
        change_mode = "signal"
        reload_check {
          address = "${NOMAD_ADDR_https}"
        }
      }

      template {
        destination = "local/server.cjs"
        data        = <<-EOT
          const fs = require("node:fs");
          const https = require("node:https");

          const env = process.env;
          const caller = env.LEAF_SPIFFE_ID.replace(/[^/]+$/, process.argv[2]);

          function load() {
            const pair = fs.readFileSync(env.LEAF_COMBINED_FILE);
            return { key: pair, cert: pair, ca: fs.readFileSync(env.LEAF_CA_FILE) };
          }

          const server = https.createServer({ ...load(), requestCert: true }, (request, response) => {
            // Node escapes a comma within a name, so no name can pass for two.
            const names = request.socket.getPeerCertificate().subjectaltname?.split(", ") ?? [];
            const admitted = names.includes("URI:" + caller);
            response.writeHead(admitted ? 200 : 403).end(admitted ? "hello from node\n" : "forbidden\n");
          });

          process.on("SIGHUP", () => server.setSecureContext(load()));
          server.listen(env.NOMAD_PORT_https, env.NOMAD_IP_https);
        EOT
      }
    }
  }
}
