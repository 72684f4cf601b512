# A Java server that takes its key and roots from the two PKCS#12 stores, and
# admits one caller by its SPIFFE ID. It needs a JDK, 17 or later.
#
#   nomad job run example/java.nomad.hcl

locals {
  # Java insists on a password. What protects the key is the file's mode.
  password = "changeit"
}

job "java" {
  datacenters = ["dc1"]

  group "java" {
    network {
      port "https" {}
    }

    task "server" {
      driver = "leaf"
      config {
        service = "ledger"
        command = "/usr/bin/java"
        args = [
          "-Xmx128m",
          "-Djavax.net.ssl.keyStore=${NOMAD_SECRETS_DIR}/tls/keystore.p12",
          "-Djavax.net.ssl.keyStorePassword=${local.password}",
          "-Djavax.net.ssl.trustStore=${NOMAD_SECRETS_DIR}/tls/truststore.p12",
          "-Djavax.net.ssl.trustStorePassword=${local.password}",
          "${NOMAD_TASK_DIR}/Server.java",
          "caller",
        ]
        pkcs12 {
          password = local.password
        }

        # Java reads its stores once. With several instances, raise the splay
        # (5m by default) so that they do not restart together.
        change_mode = "restart"
        splay       = "2s"
      }

      template {
        destination = "local/Server.java"
        data        = <<-EOT
          import com.sun.net.httpserver.*;
          import java.io.IOException;
          import java.net.InetSocketAddress;
          import java.security.cert.*;
          import java.util.List;
          import javax.net.ssl.*;

          class Server {
            static final int URI_NAME = 6;

            public static void main(String[] args) throws Exception {
              var own = System.getenv("LEAF_SPIFFE_ID");
              var caller = own.substring(0, own.lastIndexOf('/') + 1) + args[0];

              var port = Integer.parseInt(System.getenv("NOMAD_PORT_https"));
              var server = HttpsServer.create(new InetSocketAddress(System.getenv("NOMAD_IP_https"), port), 0);
              server.setHttpsConfigurator(new HttpsConfigurator(SSLContext.getDefault()) {
                @Override public void configure(HttpsParameters connection) {
                  var parameters = getSSLContext().getDefaultSSLParameters();
                  parameters.setNeedClientAuth(true);
                  connection.setSSLParameters(parameters);
                }
              });
              server.createContext("/", exchange -> {
                var admitted = isFrom((HttpsExchange) exchange, caller);
                var body = (admitted ? "hello from java\n" : "forbidden\n").getBytes();
                exchange.sendResponseHeaders(admitted ? 200 : 403, body.length);
                exchange.getResponseBody().write(body);
                exchange.close();
              });
              server.start();
            }

            static boolean isFrom(HttpsExchange exchange, String id) throws IOException {
              var peer = (X509Certificate) exchange.getSSLSession().getPeerCertificates()[0];
              try {
                var names = peer.getSubjectAlternativeNames();
                return names != null && names.contains(List.of(URI_NAME, id));
              } catch (CertificateParsingException e) {
                return false;
              }
            }
          }
        EOT
      }

      resources {
        cpu    = 500
        memory = 512
      }
    }
  }
}
