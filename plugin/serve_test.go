package plugin

import (
	"bufio"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/plugin/proto"
)

// launch runs this test binary as Nomad runs the plugin, and shakes hands.
func launch(t *testing.T, stderr *os.File) nomadClient {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), os.Args[0])
	sockets := must(os.MkdirTemp("", "leaf"))(t) // t.TempDir may be too long for a socket
	t.Cleanup(func() { _ = os.RemoveAll(sockets) })
	cmd.Env = []string{cookieKey + "=" + cookieValue, "PLUGIN_PROTOCOL_VERSIONS=2", "TMPDIR=" + sockets}
	cmd.Stderr = stderr
	stdout := must(cmd.StdoutPipe())(t)
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() })

	line, err := bufio.NewReader(stdout).ReadString('\n')
	parts := strings.Split(strings.TrimSpace(line), "|")
	if err != nil || len(parts) < 5 || parts[1] != "2" || parts[2] != "unix" || parts[4] != "grpc" {
		t.Fatalf("got the handshake %q, %v", line, err)
	}
	return dial(t, "unix://"+parts[3])
}

// A killed Nomad client leaves the plugin such a stderr. go-plugin logs its
// address there before the handshake.
func TestPluginSurvivesLoggingToABrokenPipe(t *testing.T) {
	reader, writer, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	_ = reader.Close()
	defer func() { _ = writer.Close() }()

	info := must(launch(t, writer).PluginInfo(t.Context(), &proto.PluginInfoRequest{}))(t)
	equal(t, info.GetName(), "leaf")
	equal(t, info.GetType(), proto.PluginType_DRIVER)
}

// Nomad validates in a second process while the first still owns state_dir.
func TestSetConfigLeavesStateDirAlone(t *testing.T) {
	dir := t.TempDir()
	state := filepath.Join(dir, "state")
	log := must(os.Create(filepath.Join(dir, "log")))(t)
	defer func() { _ = log.Close() }()

	must(launch(t, log).SetConfig(t.Context(), &proto.SetConfigRequest{MsgpackConfig: msgpack(t, block{"state_dir": state})}))(t)
	if _, err := os.Lstat(state); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("state_dir after SetConfig: got %v, want it not to exist", err)
	}
}
