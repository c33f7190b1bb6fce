package servicefile

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	kubejson "k8s.io/apimachinery/pkg/runtime/serializer/json"
	utiljson "k8s.io/apimachinery/pkg/util/json"
	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
)

// The limits on one Kubernetes object, which are above what an API server stores.
const (
	maxObjectValues = 250_000
	maxObjectDepth  = 100
)

// toJSON returns a part of a file as the JSON that kubectl would send for it.
func (d *decoder) toJSON(p place) ([]byte, error) {
	standalone, err := d.expand(p, d.budget-maxObjectValues, 0)
	if err != nil {
		return nil, err
	}
	text, err := yaml.Marshal(standalone)
	if err == nil {
		text, err = utilyaml.ToJSON(text)
	}
	if err != nil {
		return nil, p.fault("%v", err)
	}
	return text, nil
}

// expand copies a tree with its aliases replaced, since they may point outside it. It stops when the
// budget has fallen to floor.
func (d *decoder) expand(p place, floor, depth int) (*yaml.Node, error) {
	n := resolve(p.node)
	if err := d.spend(p, n); err != nil {
		return nil, err
	}
	if d.budget < floor || depth > maxObjectDepth {
		return nil, p.fault("the object is over the limit of %d values, %d deep", maxObjectValues, maxObjectDepth)
	}
	copied := &yaml.Node{Kind: n.Kind, Value: n.Value, Style: n.Style & yaml.TaggedStyle}
	if copied.Style != 0 {
		copied.Tag = n.Tag
	}
	if n.Kind == yaml.ScalarNode && n.Style&^yaml.TaggedStyle != 0 {
		copied.Style |= yaml.DoubleQuotedStyle
	}
	seen := map[string]bool{}
	for i, item := range n.Content {
		at := place{p.file, item, fmt.Sprintf("%s[%d]", p.field, i)}
		if n.Kind == yaml.MappingNode {
			name := n.Content[i-i%2].Value
			at.field = strings.TrimPrefix(p.field+"."+name, ".")
			if i%2 == 0 && seen[name] {
				return nil, at.fault("given twice")
			}
			seen[name] = true
		}
		item, err := d.expand(at, floor, depth+1)
		if err != nil {
			return nil, err
		}
		copied.Content = append(copied.Content, item)
	}
	return copied, nil
}

// decodeObject fills a Kubernetes object as the API server does when its validation is strict. An
// unknown field in what a cluster adds to an object is only noted, since releases differ in those.
func (s *Set) decodeObject(p place, into runtime.Object) error {
	text, err := s.decoder.toJSON(p)
	if err != nil {
		return err
	}
	_, _, err = s.strict.Decode(text, nil, into)
	unknown, onlyUnknown := runtime.AsStrictDecodingError(err)
	if err != nil && !onlyUnknown {
		return explain(p, text, reflect.TypeOf(into).Elem(), err)
	}
	if err == nil {
		return nil
	}
	for _, err := range unknown.Errors() {
		field, named := err.(interface{ FieldPath() string })
		if !named {
			return p.fault("%v", err)
		}
		path := field.FieldPath()
		if path == "status" {
			continue // Kubernetes 1.24 to 1.27 gave one to a NetworkPolicy.
		}
		if !strings.HasPrefix(path, "metadata.") && !strings.HasPrefix(path, "status.") {
			return p.at(path).fault("no such field; check its spelling and its indent")
		}
		s.note(p.at(path), "no such field, so it is ignored")
	}
	return nil
}

// newStrictDecoder has no types registered, so it fills whatever object it is given.
func newStrictDecoder() runtime.Decoder {
	none := runtime.NewScheme()
	options := kubejson.SerializerOptions{Strict: true}
	return kubejson.NewSerializerWithOptions(kubejson.DefaultMetaFactory, none, none, options)
}

// explain finds the value that an object's decoding failed on, which the library does not always name.
func explain(p place, text []byte, object reflect.Type, cause error) error {
	var whole any
	_ = utiljson.Unmarshal(text, &whole) // The library made this text.
	path := culprit(whole, func(part any) bool {
		text, _ := json.Marshal(part) // It came from JSON.
		err := utiljson.Unmarshal(text, reflect.New(object).Interface())
		if err != nil {
			cause = err
		}
		return err != nil
	})
	p = p.at(strings.TrimPrefix(path, "."))
	wrong, ok := errors.AsType[*json.UnmarshalTypeError](cause)
	if !ok {
		return p.fault("%v", cause)
	}
	switch wrong.Type.Kind() {
	case reflect.String:
		return p.fault("want text; put a number, or a word such as yes, in quotes")
	case reflect.Bool:
		return p.fault("want true or false, without quotes")
	case reflect.Slice:
		return p.fault("want a list")
	case reflect.Struct, reflect.Map:
		return p.fault("want fields of the form name: value")
	default:
		return p.fault("want a whole number in range, without quotes")
	}
}

// culprit returns the path to the smallest part of a JSON value that still fails without the rest.
func culprit(value any, fails func(any) bool) string {
	switch value := value.(type) {
	case map[string]any:
		if fails(map[string]any{}) {
			return ""
		}
		for _, name := range slices.Sorted(maps.Keys(value)) {
			failsAlone := func(part any) bool { return fails(map[string]any{name: part}) }
			if failsAlone(value[name]) {
				return "." + name + culprit(value[name], failsAlone)
			}
		}
	case []any:
		if fails([]any{}) {
			return ""
		}
		failsAlone := func(part any) bool { return fails([]any{part}) }
		if i := slices.IndexFunc(value, failsAlone); i >= 0 {
			return fmt.Sprintf("[%d]%s", i, culprit(value[i], failsAlone))
		}
	}
	return ""
}

// plainNamespace maps the default namespace to none, so that its services have plain names.
func plainNamespace(name string) string {
	if name == metav1.NamespaceDefault {
		return ""
	}
	return name
}

// oneOf returns the spelling in allowed of a field's value. The first is the default.
func oneOf[T ~string](p place, value T, allowed ...T) (T, error) {
	var words []string
	for _, word := range allowed {
		if value == "" || strings.EqualFold(string(word), string(value)) {
			return word, nil
		}
		words = append(words, string(word))
	}
	return "", p.fault("%q is not one of %s", value, strings.Join(words, ", "))
}

// portNumber narrows a port, which Kubernetes' types hold in 32 bits.
func portNumber(p place, number int32) (uint16, error) {
	if number != int32(uint16(number)) {
		return 0, p.fault("%d is not a port from 1 to 65535", number)
	}
	return uint16(number), nil
}

// setWord reads one of the model's words. An empty one leaves the default.
func setWord[T ~string](p place, word T, into interface{ UnmarshalText([]byte) error }) error {
	if word == "" {
		return nil
	}
	if err := into.UnmarshalText([]byte(word)); err != nil {
		return p.fault("%v", err)
	}
	return nil
}

func valueOf[T any](p *T) (value T) {
	if p != nil {
		value = *p
	}
	return value
}
