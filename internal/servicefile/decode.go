package servicefile

import (
	"encoding"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// ignored stands for a field that is known and has no bearing on routing.
type ignored struct{}

// A shorthand is a struct that may also be written as one word.
type shorthand interface{ parseWord(string) error }

// A decoder fills the structs of twill's own form by their JSON names. YAML's own decoder would not
// say which field is at fault, and says which line only for some faults.
type decoder struct {
	// budget is how many more values may be read.
	budget int
	fields map[reflect.Type]map[string][]int
}

// bytesPerValue is how much text costs as much of the budget as one value.
const bytesPerValue = 16

// spend charges for reading a node. Aliases let a small file stand for a huge one.
func (d *decoder) spend(p place, n *yaml.Node) error {
	d.budget -= 1 + len(n.Value)/bytesPerValue
	if d.budget < 0 {
		return p.fault("the file's aliases expand to too much")
	}
	return nil
}

func decode[T any](d *decoder, p place) (value T, err error) {
	err = d.value(p, reflect.ValueOf(&value).Elem())
	return value, err
}

func resolve(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

func isNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.ShortTag() == "!!null" }

func (d *decoder) value(p place, v reflect.Value) error {
	p.node = resolve(p.node)
	if err := d.spend(p, p.node); err != nil {
		return err
	}
	if isNull(p.node) || v.Type() == reflect.TypeFor[ignored]() {
		return nil
	}
	text, isText := v.Addr().Interface().(encoding.TextUnmarshaler)
	word, isWord := v.Addr().Interface().(shorthand)
	isScalar := p.node.Kind == yaml.ScalarNode
	var err error
	switch kind := v.Kind(); {
	case kind == reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		return d.value(p, v.Elem())
	case isText && isScalar:
		err = text.UnmarshalText([]byte(strings.TrimSpace(p.node.Value)))
	case isWord && isScalar:
		err = word.parseWord(p.node.Value)
	case kind == reflect.Slice:
		return d.list(p, v)
	case !isText && (kind == reflect.Struct || kind == reflect.Map):
		return d.mapping(p, v, 0)
	case !isScalar:
		return p.fault("want a single value")
	default:
		err = setScalar(v, p.node.Value)
	}
	if err != nil {
		return p.fault("%v", err)
	}
	return nil
}

func setScalar(v reflect.Value, text string) error {
	switch v.Kind() {
	case reflect.String:
		v.SetString(text)
	case reflect.Bool:
		truth, known := map[string]bool{"true": true, "yes": true, "false": false, "no": false}[strings.ToLower(text)]
		if !known {
			return fmt.Errorf("%q is not true or false", text)
		}
		v.SetBool(truth)
	default:
		n, err := strconv.ParseUint(text, 10, v.Type().Bits())
		if err != nil {
			return fmt.Errorf("%q is not a whole number from 0 to %d", text, uint64(1)<<v.Type().Bits()-1)
		}
		v.SetUint(n)
	}
	return nil
}

func (d *decoder) list(p place, v reflect.Value) error {
	if p.node.Kind != yaml.SequenceNode {
		return p.fault("want a list")
	}
	v.Set(reflect.MakeSlice(v.Type(), len(p.node.Content), len(p.node.Content)))
	for i, item := range p.node.Content {
		if err := d.value(place{p.file, item, p.field + "[" + strconv.Itoa(i) + "]"}, v.Index(i)); err != nil {
			return err
		}
	}
	return nil
}

func (d *decoder) mapping(p place, v reflect.Value, merges int) error {
	if p.node.Kind != yaml.MappingNode {
		return p.fault("want fields of the form name: value")
	}
	if err := d.merge(p, v, merges); err != nil {
		return err
	}
	seen := map[string]bool{}
	for pair := range slices.Chunk(p.node.Content, 2) {
		name := pair[0].Value
		key := place{p.file, pair[0], strings.TrimPrefix(p.field+"."+name, ".")}
		if seen[name] {
			return key.fault("given twice")
		}
		if seen[name] = true; name == "<<" {
			continue
		}
		if err := d.entry(key, name, pair[1], v); err != nil {
			return err
		}
	}
	return nil
}

// merge reads the mappings that "<<" names, last first, so that earlier ones and the mapping's own
// fields win.
func (d *decoder) merge(p place, v reflect.Value, depth int) error {
	const deepest = 16
	merged := child(p.node, "<<")
	if merged == nil {
		return nil
	}
	sources := []*yaml.Node{merged}
	if merged.Kind == yaml.SequenceNode {
		sources = merged.Content
	}
	for _, source := range slices.Backward(sources) {
		if d.budget--; depth > deepest || d.budget < 0 {
			return p.fault("the file's aliases expand to too much")
		}
		if err := d.mapping(place{p.file, resolve(source), p.field}, v, depth+1); err != nil {
			return err
		}
	}
	return nil
}

func (d *decoder) entry(key place, name string, value *yaml.Node, v reflect.Value) error {
	p := place{key.file, value, key.field}
	if v.Kind() == reflect.Map {
		if v.IsNil() {
			v.Set(reflect.MakeMap(v.Type()))
		}
		element := reflect.New(v.Type().Elem()).Elem()
		err := d.value(p, element)
		v.SetMapIndex(reflect.ValueOf(name), element)
		return err
	}
	fields := d.fieldsOf(v.Type())
	if index, known := fields[name]; known {
		return d.value(p, v.FieldByIndex(index))
	}
	return key.fault("no such field; there are %s", strings.Join(slices.Sorted(maps.Keys(fields)), ", "))
}

// fieldsOf lists a struct's fields by JSON name. An outer field hides an embedded one.
func (d *decoder) fieldsOf(t reflect.Type) map[string][]int {
	if fields, known := d.fields[t]; known {
		return fields
	}
	fields := map[string][]int{}
	for f := range t.Fields() {
		if name, _, _ := strings.Cut(f.Tag.Get("json"), ","); name != "" {
			fields[name] = f.Index
		} else if f.Anonymous {
			for name, index := range d.fieldsOf(f.Type) {
				if fields[name] == nil {
					fields[name] = slices.Concat(f.Index, index)
				}
			}
		}
	}
	d.fields[t] = fields
	return fields
}
