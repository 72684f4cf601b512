package plugin

import (
	"errors"
	"reflect"

	"github.com/hashicorp/go-msgpack/v2/codec"

	"github.com/nomad-driver-leaf/nomad-driver-leaf/internal/config"
	"github.com/nomad-driver-leaf/nomad-driver-leaf/plugin/proto"
)

// specOf describes a block in Nomad's terms. Limits are left to the decoder,
// whose errors say more than Nomad's.
func specOf(schema config.Schema) *proto.Spec {
	attributes := make(map[string]*proto.Spec, len(schema))
	for _, key := range schema {
		attributes[key.Name] = specOfKey(key)
	}
	return &proto.Spec{Block: &proto.Spec_Object{Object: &proto.Object{Attributes: attributes}}}
}

func specOfKey(key config.Key) *proto.Spec {
	attr := &proto.Attr{Name: key.Name}
	switch key.Kind {
	case config.Block:
		return &proto.Spec{Block: &proto.Spec_BlockValue{BlockValue: &proto.Block{Name: key.Name, Nested: specOf(key.Keys)}}}
	case config.Blocks:
		return &proto.Spec{Block: &proto.Spec_BlockList{BlockList: &proto.BlockList{Name: key.Name, Nested: specOf(key.Keys)}}}
	case config.Text, config.Flag:
		attr.Type = "string" // bool would refuse 1 and "True"
	case config.List:
		attr.Type = "any" // list(string) would refuse one value without brackets
	case config.Map:
		attr.Type = "any" // a block arrives as a list of maps, and "=" as one map
	case config.StrictList:
		attr.Type = "list(string)"
	}
	return &proto.Spec{Block: &proto.Spec_Attr{Attr: attr}}
}

// decodeBlock reads a block as Nomad encodes it. No bytes give a nil map.
func decodeBlock(encoded []byte) (map[string]any, error) {
	var raw map[string]any
	if len(encoded) == 0 {
		return raw, nil
	}
	handle := &codec.MsgpackHandle{}
	handle.RawToString = true
	handle.MapType = reflect.TypeFor[map[string]any]()
	if codec.NewDecoderBytes(encoded, handle).Decode(&raw) != nil {
		// The decoder's error may quote the input, which can hold a token.
		return nil, errors.New("the configuration that Nomad sent is not a msgpack map")
	}
	return raw, nil
}
