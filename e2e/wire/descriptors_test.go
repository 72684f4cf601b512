// Package wire checks our side of Nomad's plugin protocol against a real Nomad.
package wire

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/e2e/cluster"
	_ "github.com/nomad-driver-leaf/nomad-driver-leaf/plugin/proto"
)

const packagePrefix = "hashicorp.nomad.plugins."

func TestMain(m *testing.M) { cluster.Main(m) }

// declarations maps the full name of each field, enum value and method to what
// decides its form on the wire.
type declarations map[string]string

func TestCoreOurProtoFilesAgreeWithNomads(t *testing.T) {
	binary := cluster.NomadBinary(t)
	version := cluster.VersionOf(t, binary)
	theirs := embeddedIn(t, binary)
	if len(theirs) == 0 {
		t.Fatalf("found no gzipped descriptors in %s; a newer generator may embed them uncompressed", binary)
	}
	ours := declarations{}
	protoregistry.GlobalFiles.RangeFiles(func(file protoreflect.FileDescriptor) bool {
		ours.addFile(protodesc.ToFileDescriptorProto(file))
		return true
	})
	if len(ours) == 0 {
		t.Fatal("found no descriptors of our own")
	}

	for name, our := range ours {
		switch their, found := theirs[name]; {
		case !found && !mayLack(version, name):
			t.Errorf("Nomad %s has no %s", version, name)
		case found && their != our:
			t.Errorf("%s is %q here and %q in Nomad %s", name, our, their, version)
		}
	}
	t.Logf("compared %d declarations with Nomad %s", len(ours), version)
}

func mayLack(version cluster.Version, name string) bool {
	has := func(part string) bool { return strings.Contains(name, part) }
	switch {
	case has("FSIsolation.UNVEIL"), has("dynamic_workload_users"):
		return !version.AtLeast(1, 8)
	case has("Topology"):
		return !version.AtLeast(1, 7)
	case has("TaskConfig.parent_job_id"):
		return !version.AtLeast(1, 6)
	case has("TaskConfig.job_id"), has("TaskConfig.namespace"):
		return version.AtLeast(1, 4) && !version.AtLeast(1, 6)
	}
	return false
}

// embeddedIn finds the descriptors that protoc-gen-go left in a binary, each
// as a gzip stream with an empty header.
func embeddedIn(t *testing.T, path string) declarations {
	t.Helper()
	binary, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	found := declarations{}
	for header := []byte("\x1f\x8b\x08\x00\x00\x00\x00\x00"); ; binary = binary[len(header):] {
		start := bytes.Index(binary, header)
		if start < 0 {
			return found
		}
		binary = binary[start:]
		stream, err := gzip.NewReader(bytes.NewReader(binary))
		if err != nil {
			continue
		}
		stream.Multistream(false)
		var file descriptorpb.FileDescriptorProto
		if encoded, err := io.ReadAll(io.LimitReader(stream, 1<<20)); err == nil && proto.Unmarshal(encoded, &file) == nil {
			found.addFile(&file)
		}
	}
}

func (d declarations) addFile(file *descriptorpb.FileDescriptorProto) {
	if !strings.HasPrefix(file.GetPackage(), packagePrefix) {
		return
	}
	d.addTypes(file.GetPackage(), file.GetMessageType(), file.GetEnumType())
	for _, service := range file.GetService() {
		for _, m := range service.GetMethod() {
			d[file.GetPackage()+"."+service.GetName()+"."+m.GetName()] = fmt.Sprintf("takes %s (stream: %t), returns %s (stream: %t)",
				m.GetInputType(), m.GetClientStreaming(), m.GetOutputType(), m.GetServerStreaming())
		}
	}
}

func (d declarations) addTypes(scope string, messages []*descriptorpb.DescriptorProto, enums []*descriptorpb.EnumDescriptorProto) {
	for _, message := range messages {
		name := scope + "." + message.GetName()
		for _, f := range message.GetField() {
			d[name+"."+f.GetName()] = fmt.Sprintf("%d %s %s %s (oneof: %t)",
				f.GetNumber(), f.GetLabel(), f.GetType(), f.GetTypeName(), f.OneofIndex != nil)
		}
		d.addTypes(name, message.GetNestedType(), message.GetEnumType())
	}
	for _, enum := range enums {
		for _, value := range enum.GetValue() {
			d[scope+"."+enum.GetName()+"."+value.GetName()] = fmt.Sprint(value.GetNumber())
		}
	}
}
