import java.io.File;
import java.io.FileInputStream;
import java.security.KeyStore;
import java.security.cert.Certificate;
import java.security.cert.CertificateFactory;
import java.security.cert.X509Certificate;
import java.util.Arrays;
import javax.net.ssl.KeyManagerFactory;
import javax.net.ssl.SSLContext;
import javax.net.ssl.SSLSocket;
import javax.net.ssl.TrustManagerFactory;
import javax.net.ssl.X509TrustManager;

/** For each pair of a secrets/tls directory and a port, makes one call over mutual TLS. */
public class Call {
    static final char[] PASSWORD = "changeit".toCharArray();

    public static void main(String[] args) throws Exception {
        for (int i = 0; i < args.length; i += 2) {
            System.out.println("calling with " + args[i]);
            call(args[i], Integer.parseInt(args[i + 1]));
        }
    }

    static void call(String dir, int port) throws Exception {
        KeyStore keys = KeyStore.getInstance(new File(dir, "keystore.p12"), PASSWORD);
        KeyManagerFactory keyManagers = KeyManagerFactory.getInstance("PKIX");
        keyManagers.init(keys, PASSWORD);
        TrustManagerFactory trustManagers = TrustManagerFactory.getInstance("PKIX");
        trustManagers.init(KeyStore.getInstance(new File(dir, "truststore.p12"), PASSWORD));
        SSLContext context = SSLContext.getInstance("TLS");
        context.init(keyManagers.getKeyManagers(), trustManagers.getTrustManagers(), null);

        // Programs that read PEM build a store like this, which refuses a chain out of order.
        CertificateFactory pem = CertificateFactory.getInstance("X.509");
        KeyStore built = KeyStore.getInstance("PKCS12");
        built.load(null, null);
        built.setKeyEntry("leaf", keys.getKey(keys.aliases().nextElement(), PASSWORD), PASSWORD,
                pem.generateCertificates(new FileInputStream(new File(dir, "cert.pem"))).toArray(new Certificate[0]));

        try (SSLSocket socket = (SSLSocket) context.getSocketFactory().createSocket("127.0.0.1", port)) {
            socket.getOutputStream().write("GET / HTTP/1.0\r\n\r\n".getBytes());
            System.out.println(new String(socket.getInputStream().readAllBytes()));

            // They also take their trust anchors from ca.pem.
            for (Certificate root : pem.generateCertificates(new FileInputStream(new File(dir, "ca.pem")))) {
                built.setCertificateEntry("root-" + built.size(), root);
            }
            built.deleteEntry("leaf");
            trustManagers.init(built);
            Certificate[] served = socket.getSession().getPeerCertificates();
            ((X509TrustManager) trustManagers.getTrustManagers()[0])
                    .checkServerTrusted(Arrays.copyOf(served, served.length, X509Certificate[].class), "UNKNOWN");
        }
    }
}
