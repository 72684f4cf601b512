package proxy_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/gorilla/websocket"
	consul "github.com/hashicorp/consul/api"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/mesh/meshtest"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/util/testkit"
)

func allowPrefix(path string) *consul.IntentionPermission {
	return &consul.IntentionPermission{Action: allow, HTTP: &consul.IntentionHTTPPermission{PathPrefix: path}}
}

// One nginx is both the program, and a client that calls it through the mesh.
func (w *world) curlAndNginx(t *testing.T) {
	w.permit(t, "curl", "nginx", allowPrefix("/public"), allowPrefix("/chat"))
	w.setProtocol(t, "nginx", "http")
	chat := meshtest.ServeHTTP(t, testkit.Listen(t), func(out http.ResponseWriter, r *http.Request) {
		conn, err := new(websocket.Upgrader).Upgrade(out, r, nil)
		for err == nil {
			var message []byte
			if _, message, err = conn.ReadMessage(); err == nil {
				err = conn.WriteMessage(websocket.TextMessage, message)
			}
		}
	})
	program, front, secure, plain, dir := cluster.FreePort(t), cluster.FreePort(t), cluster.FreePort(t), cluster.FreePort(t), t.TempDir()
	w.spawn(t, "nginx", "nginx", "-e", "stderr", "-p", dir, "-c", w.WriteFile(t, "nginx.conf", fmt.Sprintf(`
		daemon off; master_process off; pid nginx.pid; events {}
		http {
			access_log off; client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path a; uwsgi_temp_path b; scgi_temp_path c;
			server {
				listen %s; keepalive_timeout 2ms; client_max_body_size 1m;
				location /public { return 200 "$request_method $request_uri $request_id"; }
				location /secret { return 200 "secret"; }
				location /chat {
					proxy_pass http://%s; proxy_http_version 1.1; proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection upgrade;
				}
			}
			server { listen %s; location / { proxy_pass http://%s; } }
		}`, local(program), chat.Addr(), local(front), local(plain))))
	w.runProxy(t, w.servers, "nginx", "nginx", inbound(secure, program), "")
	register(t, w.Consul, consul.AgentServiceRegistration{Name: "nginx", Port: secure})
	w.runProxy(t, w.agent, "curl", "curl", upstream("nginx", plain, ""), "")
	client := meshtest.TCP(local(plain)).HTTP(t, false)
	waitReply(t, client, "GET /public", "200 GET /public")

	upload := dir + "/upload"
	testkit.Must(t, os.WriteFile(upload, make([]byte, 8<<20), 0o600))
	curl := func(port int, path string, flags ...string) string {
		args := append([]string{"curl", "-sS", "--noproxy", "*", "--path-as-is", "-w", " %{http_code} HTTP/%{http_version} sent=%{size_upload}", "http://" + local(port) + path}, flags...)
		out, _ := w.ConsulAgent.Command(t, args...).CombinedOutput()
		return string(out)
	}
	wantText(t, curl(plain, "/public/a%2Fb//c?d;e=%zz"), "GET /public/a%2Fb//c?d;e=%zz", "200 HTTP/1.1")
	wantText(t, curl(plain, "/public", "--http2-prior-knowledge", "-d", "a"), "POST /public", "200 HTTP/2")
	wantText(t, curl(plain, "/public", "--http2"), "200 HTTP/1.1")
	wantText(t, curl(plain, "/public", "-T", upload, "--expect100-timeout", "60"), "</html> 413 HTTP/1.1 sent=0")
	wantText(t, curl(plain, "/public", "-T", upload, "-H", "Expect:"), "</html> 413")
	wantText(t, curl(front, "/public?from=nginx"), "GET /public?from=nginx", "200")
	wantText(t, curl(front, "/secret"), "RBAC: access denied", "403")
	wantText(t, curl(program, "/public/..%2Fsecret"), "secret 200")
	wantText(t, curl(plain, "/public/..%2Fsecret"), "RBAC: access denied", "403")

	t.Log("nginx closes idle connections as they are reused")
	for _, line := range []string{"GET /public", "POST /public"} {
		if got := client.Tally(t, 200, line); len(got) != 1 || got[strings.Fields(line)[0]] == 0 {
			t.Errorf("%s got %v", line, got)
		}
	}

	conn, response, err := websocket.DefaultDialer.DialContext(t.Context(), "ws://"+local(plain)+"/chat", nil)
	testkit.Must(t, err)
	defer conn.Close()
	testkit.Must(t, response.Body.Close())
	for _, message := range []string{"hello", strings.Repeat("long", 20_000)} {
		testkit.Must(t, conn.WriteMessage(websocket.TextMessage, []byte(message)))
		if _, got, err := conn.ReadMessage(); err != nil || string(got) != message {
			t.Fatalf("the WebSocket echoed %.20q with %v", got, err)
		}
	}
	w.permit(t, "curl", "nginx", allowPrefix("/public"))
	testkit.Must(t, waitCut(conn.NetConn(), time.Now().Add(cluster.Scale(time.Minute))))
}

// echoService sends each payload back, and fails a call whose metadata asks for that.
type echoService struct {
	pb.UnimplementedTestServiceServer
}

func failIfAsked(ctx context.Context) error {
	if len(metadata.ValueFromIncomingContext(ctx, "fail")) > 0 {
		return status.Error(codes.NotFound, "é as asked")
	}
	return nil
}

func (echoService) UnaryCall(ctx context.Context, r *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	caller := metadata.ValueFromIncomingContext(ctx, "x-forwarded-client-cert")
	_ = grpc.SetTrailer(ctx, metadata.Pairs("checksum-bin", "\x00\xff")) // the caller misses it
	return &pb.SimpleResponse{Payload: r.Payload, Username: strings.Join(caller, ",")}, failIfAsked(ctx)
}

func (echoService) StreamingOutputCall(r *pb.StreamingOutputCallRequest, stream pb.TestService_StreamingOutputCallServer) error {
	err := failIfAsked(stream.Context())
	for i := 0; i < 3 && err == nil; i++ {
		err = stream.Send(&pb.StreamingOutputCallResponse{Payload: r.Payload})
	}
	return err
}

func (echoService) StreamingInputCall(stream pb.TestService_StreamingInputCallServer) error {
	for size := 0; ; {
		r, err := stream.Recv()
		if err != nil {
			return stream.SendAndClose(&pb.StreamingInputCallResponse{AggregatedPayloadSize: int32(size)})
		}
		size += len(r.Payload.Body)
	}
}

func (echoService) FullDuplexCall(stream pb.TestService_FullDuplexCallServer) error {
	for err := failIfAsked(stream.Context()); ; {
		if err != nil {
			return err
		}
		var r *pb.StreamingOutputCallRequest
		if r, err = stream.Recv(); errors.Is(err, io.EOF) {
			return nil
		} else if err == nil {
			err = stream.Send(&pb.StreamingOutputCallResponse{Payload: r.Payload})
		}
	}
}

func (w *world) grpcCalls(t *testing.T) {
	const methods = "/grpc.testing.TestService/"
	w.permit(t, "stub", "echo", allowPrefix(methods))
	w.setProtocol(t, "echo", "grpc")
	server, listener := grpc.NewServer(), testkit.Listen(t)
	pb.RegisterTestServiceServer(server, echoService{})
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	go server.Serve(listener) //nolint:errcheck // it ends with the listener
	t.Cleanup(server.Stop)
	secure, checked, plain := cluster.FreePort(t), cluster.FreePort(t), cluster.FreePort(t)
	w.runProxy(t, w.servers, "echo", "echo", fmt.Sprintf("inbound {\nlisten = %d\nto = %q\n}\nexpose {\nlisten = %d\npath = \"/grpc.health.v1.Health/Check\"\nto = %[2]q\n}", secure, listener.Addr(), checked), "")
	register(t, w.Consul, consul.AgentServiceRegistration{Name: "echo", Port: secure, Check: &consul.AgentServiceCheck{GRPC: local(checked), Interval: "1s"}})
	w.waitHealthy(t, "echo", 1)
	w.runProxy(t, w.agent, "stub", "stub", upstream("echo", plain, ""), "")

	conn, err := grpc.NewClient(local(plain), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
	testkit.Must(t, err)
	defer conn.Close()
	ctx, cancel := context.WithDeadline(t.Context(), time.Now().Add(cluster.Scale(time.Minute)))
	defer cancel()
	client, payload := pb.NewTestServiceClient(conn), &pb.Payload{Body: make([]byte, 1<<20)}
	request := &pb.StreamingOutputCallRequest{Payload: payload}
	wantCode := func(err error, code codes.Code, message string) {
		t.Helper()
		if got := status.Convert(err); got.Code() != code || !strings.Contains(got.Message(), message) {
			t.Errorf("got %v, want %s with %q", err, code, message)
		}
	}

	var trailer metadata.MD
	unary, err := client.UnaryCall(ctx, &pb.SimpleRequest{Payload: payload}, grpc.Trailer(&trailer))
	if testkit.Must(t, err); len(unary.Payload.Body) != 1<<20 || !strings.Contains(unary.Username, ";URI="+w.ca.ID("stub")) || fmt.Sprintf("%x", trailer["checksum-bin"]) != "[00ff]" {
		t.Errorf("the unary call got %d bytes, %q and %q", len(unary.Payload.Body), unary.Username, trailer)
	}

	down, err := client.StreamingOutputCall(ctx, request)
	messages := -1
	for ; err == nil; messages++ {
		_, err = down.Recv()
	}
	if messages != 3 || !errors.Is(err, io.EOF) {
		t.Errorf("the server's stream ended after %d messages with %v", messages, err)
	}

	up, err := client.StreamingInputCall(ctx)
	testkit.Must(t, err)
	for range 3 {
		testkit.Must(t, up.Send(&pb.StreamingInputCallRequest{Payload: payload}))
	}
	if sum, err := up.CloseAndRecv(); err != nil || sum.AggregatedPayloadSize != 3<<20 {
		t.Errorf("the client's stream got %v and %v", sum, err)
	}

	both, err := client.FullDuplexCall(ctx)
	testkit.Must(t, err)
	for range 3 {
		testkit.Must(t, both.Send(request))
		_, err = both.Recv()
		testkit.Must(t, err)
	}

	t.Log("an error before the first message, while the client has yet to send")
	failing := metadata.AppendToOutgoingContext(ctx, "fail", "1")
	for range 20 {
		refused, err := client.FullDuplexCall(failing)
		testkit.Must(t, err)
		_, err = refused.Recv()
		wantCode(err, codes.NotFound, "é as asked")
		_, err = client.UnaryCall(failing, &pb.SimpleRequest{})
		wantCode(err, codes.NotFound, "é as asked")
	}
	_, err = grpc_health_v1.NewHealthClient(conn).Check(ctx, &grpc_health_v1.HealthCheckRequest{})
	wantCode(err, codes.PermissionDenied, "RBAC: access denied")

	w.permit(t, "stub", "echo", allowPrefix(methods+"UnaryCall"))
	_, err = both.Recv()
	wantCode(err, codes.PermissionDenied, "no permission of the intention stub -> echo allows it")
	_, err = client.UnaryCall(ctx, &pb.SimpleRequest{})
	testkit.Must(t, err)
}

// HAProxy has Envoy's habits here: TLS 1.2 at most, and the version of HTTP by ALPN.
func (w *world) haproxyHTTP(t *testing.T) {
	for protocol, alpn := range map[string]string{"http": "http/1.1", "http2": "h2"} {
		ours, theirs := "leaf-"+protocol, "haproxy-"+protocol
		w.intend(t, theirs, ours, allow)
		w.setProtocol(t, ours, protocol)
		w.setProtocol(t, theirs, protocol)
		s := w.serveHTTP(t, consul.AgentServiceRegistration{Name: ours}, meshtest.Named(ours), "")
		combined, roots := w.certificateFiles(t, w.Consul, theirs)
		in, out := cluster.FreePort(t), cluster.FreePort(t)
		w.runHAProxy(t, theirs, `
			listen out
				mode http
				bind %[1]s
				server ours %[2]s %[3]s
			listen in
				mode http
				bind %[4]s %[3]s
				http-request return status 200 content-type text/plain lf-string "%%[ssl_fc_alpn] %%[fc_http_major] %%[pathq]"`,
			local(out), local(s.port), fmt.Sprintf("ssl crt %s ca-file %s verify required ssl-max-ver TLSv1.2 alpn %s", combined, roots, alpn), local(in))
		register(t, w.Consul, consul.AgentServiceRegistration{Name: theirs, Port: in})
		waitReply(t, meshtest.TCP(local(out)).HTTP(t, false), "POST /a/../b", "200 "+ours+" /b")
		_, dial := w.call(t, w.agent, "to-"+theirs, theirs, "")
		waitReply(t, dial.HTTP(t, false), "GET /a?b", fmt.Sprintf("200 %s %s /a?b", alpn, alpn[len(alpn)-1:]))
	}
}
