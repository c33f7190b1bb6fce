package kubeapi

import (
	"bytes"
	"encoding/binary"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// A shape is the fields to keep of a protobuf message, by number. A field with a nil shape is kept whole.
type shape map[protowire.Number]shape

// podShape is what network policy reads of a Pod. To decode the rest of each is most of the cost of a large listing.
var (
	podShape = shape{
		// metadata: name, namespace, uid, resourceVersion, creationTimestamp, labels, annotations
		1: {1: nil, 3: nil, 5: nil, 6: nil, 8: nil, 11: nil, 12: nil},
		// spec: containers, hostNetwork, initContainers
		2: {2: containerShape, 11: nil, 20: containerShape},
		// status: phase, podIPs
		3: {1: nil, 12: nil},
	}
	// ports, restartPolicy
	containerShape = shape{6: nil, 24: nil}
)

// An object on the wire is the magic, and an envelope with its type in field 1 and its content in field 2.
const magic = "k8s\x00"

var envelopes = []struct {
	start []byte
	shape shape
}{
	{[]byte(magic + "\x0a\x09\x0a\x02v1\x12\x03Pod"), shape{1: nil, 2: podShape}},
	{[]byte(magic + "\x0a\x0d\x0a\x02v1\x12\x07PodList"), shape{1: nil, 2: {1: nil, 2: podShape}}},
}

// prune appends what a shape keeps of a message. It returns false for one that is malformed.
func prune(out, message []byte, keep shape) (_ []byte, ok bool) {
	for len(message) > 0 {
		number, kind, size := protowire.ConsumeField(message)
		if size < 0 {
			return nil, false
		}
		field := message[:size]
		message = message[size:]
		inner, kept := keep[number]
		switch {
		case !kept:
		case inner == nil || kind != protowire.BytesType:
			out = append(out, field...)
		default:
			_, _, tagSize := protowire.ConsumeTag(field)
			content, _ := protowire.ConsumeBytes(field[tagSize:])
			start := len(out) + tagSize
			if out, ok = prune(append(out, field[:tagSize]...), content, inner); !ok {
				return nil, false
			}
			var length [binary.MaxVarintLen64]byte
			out = slices.Insert(out, start, protowire.AppendVarint(length[:0], uint64(len(out)-start))...)
		}
	}
	return out, true
}

// A podPruner decodes only the podShape of each Pod, and all of any other object.
type podPruner struct{ runtime.Serializer }

func (p podPruner) Decode(data []byte, defaults *schema.GroupVersionKind, into runtime.Object) (runtime.Object, *schema.GroupVersionKind, error) {
	for _, e := range envelopes {
		if !bytes.HasPrefix(data, e.start) {
			continue
		}
		if pruned, ok := prune(append(make([]byte, 0, len(data)/8), magic...), data[len(magic):], e.shape); ok {
			data = pruned
		}
	}
	return p.Serializer.Decode(data, defaults, into)
}

// pruningCodecs puts a podPruner before the decoder of protobuf.
type pruningCodecs struct{ runtime.NegotiatedSerializer }

func (c pruningCodecs) SupportedMediaTypes() []runtime.SerializerInfo {
	all := slices.Clone(c.NegotiatedSerializer.SupportedMediaTypes())
	for i, info := range all {
		if info.MediaType == runtime.ContentTypeProtobuf {
			all[i].Serializer = podPruner{info.Serializer}
		}
	}
	return all
}
