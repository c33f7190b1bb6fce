package nftable

import (
	"encoding/binary"
	"hash/maphash"
)

// An Array is many values of a map, which one Element stands for. The key of each is the element's, followed by
// its index as a 32-bit number in the host's byte order. An update compares two arrays without making their keys.
type Array struct {
	values []string
	digest uint64
}

// NewArray returns an array of values, none of which is empty. The caller must not change them.
func NewArray(values []string) *Array {
	var hash maphash.Hash
	hash.SetSeed(digestSeed)
	for _, value := range values {
		hash.WriteString(value)
	}
	return &Array{values, hash.Sum64()}
}

// Len returns the count of values. A nil Array has none.
func (a *Array) Len() int {
	if a == nil {
		return 0
	}
	return len(a.values)
}

// value returns "" beyond the array's end.
func (a *Array) value(index int) string {
	if index >= a.Len() {
		return ""
	}
	return a.values[index]
}

// at returns the plain element for one index of an element's array.
func (e Element) at(index int) Element {
	var room [64]byte // No key is longer than the registers.
	key := binary.NativeEndian.AppendUint32(append(room[:0], e.Key...), uint32(index))
	return Element{Set: e.Set, Key: string(key), Value: e.Array.values[index]}
}

func (e Element) digest() uint64 {
	var values uint64
	if e.Array != nil {
		values, e.Array = e.Array.digest, nil
	}
	hash := maphash.Comparable(digestSeed, e)
	return maphash.Comparable(digestSeed, [2]uint64{hash, values})
}

// replaceArray notes the values in which two elements with one key differ. Either may be the zero Element.
func (c change) replaceArray(old, now Element) {
	for i := range max(old.Array.Len(), now.Array.Len()) {
		if old.Array.value(i) == now.Array.value(i) {
			continue
		}
		if i < old.Array.Len() {
			c.take(old.Set, old.at(i).Key)
		}
		if i < now.Array.Len() {
			c.put(now.at(i))
		}
	}
}
