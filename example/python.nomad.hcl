# A Python server that admits one caller by its SPIFFE ID, and takes new files on
# SIGHUP. It needs only the standard library.
#
#   nomad job run example/python.nomad.hcl

job "python" {
  datacenters = ["dc1"]

  group "python" {
    network {
      port "https" {}
    }

    task "server" {
      driver = "leaf"
      config {
        service     = "quotes"
        command     = "/usr/bin/python3"
        args        = ["${NOMAD_TASK_DIR}/server.py", "caller"]
        change_mode = "signal"
        reload_check {
          address = "${NOMAD_ADDR_https}"
        }
      }

      template {
        destination = "local/server.py"
        data        = <<-EOT
          import http.server, os, signal, ssl, sys

          caller = os.environ["LEAF_SPIFFE_ID"].rpartition("/")[0] + "/" + sys.argv[1]

          # A context can gain roots but never lose one, so each reload makes a new one.
          def load(*_):
              global context
              new = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
              new.load_cert_chain(os.environ["LEAF_COMBINED_FILE"])
              new.load_verify_locations(os.environ["LEAF_CA_FILE"])
              new.verify_mode = ssl.CERT_REQUIRED
              context = new

          class Server(http.server.ThreadingHTTPServer):
              # This runs in the connection's own thread, so a slow handshake holds up no other.
              def finish_request(self, plain, address):
                  plain.settimeout(30)
                  try:
                      with context.wrap_socket(plain, server_side=True) as connection:
                          super().finish_request(connection, address)
                  except OSError as error:
                      print(address[0], error, file=sys.stderr)

          class Handler(http.server.BaseHTTPRequestHandler):
              def do_GET(self):
                  admitted = ("URI", caller) in self.connection.getpeercert().get("subjectAltName", ())
                  body = b"hello from python\n" if admitted else b"forbidden\n"
                  self.send_response(200 if admitted else 403)
                  self.send_header("Content-Length", len(body))
                  self.end_headers()
                  self.wfile.write(body)

          signal.signal(signal.SIGHUP, load)
          load()
          Server((os.environ["NOMAD_IP_https"], int(os.environ["NOMAD_PORT_https"])), Handler).serve_forever()
        EOT
      }
    }
  }
}
