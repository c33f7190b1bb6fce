// Package promise holds tests to what a release has promised. The records are in tests/promises.
package promise

import (
	"bytes"
	"cmp"
	"encoding"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"twill/internal/node/statefile"
)

// recordVariable lets a test add to its record.
const recordVariable = "TWILL_TEST_RECORD"

// Recording reports whether the run is to bring the records up to date.
func Recording() bool { return os.Getenv(recordVariable) != "" }

// Path returns that of a record, from any package's folder.
func Path(name string) string {
	root := "."
	for depth := 0; depth < 8 && !statefile.Exists(filepath.Join(root, "go.mod")); depth++ {
		root = filepath.Join(root, "..")
	}
	return filepath.Join(root, "tests", "promises", name)
}

// OnlyGrows fails if a line of a record is no longer among those that the code has, or if the code has one
// that is not recorded.
func OnlyGrows(t *testing.T, name string, have []string) {
	t.Helper()
	text, _ := os.ReadFile(Path(name)) // Without a record, every line is new.
	recorded, added := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' }), []string{}
	for _, line := range recorded {
		if !slices.Contains(have, line) {
			t.Errorf("%s promises this, which has gone or changed: %s", name, line)
		}
	}
	for _, line := range have {
		if !slices.Contains(recorded, line) {
			added = append(added, line)
		}
	}
	all := slices.Compact(slices.Sorted(slices.Values(append(recorded, added...))))
	if len(added) > 0 && !Recording() {
		t.Errorf("%s lacks these; to promise them for good, run the test with %s=1:\n%s", name, recordVariable, strings.Join(added, "\n"))
	} else if len(added) > 0 {
		if err := os.WriteFile(Path(name), []byte(strings.Join(all, "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
}

// Fields returns the path and the JSON type of every field that a type is written with.
func Fields[T any](title string) []string { return fields(title+" ", reflect.TypeFor[T](), nil) }

func fields(path string, t reflect.Type, within []reflect.Type) (lines []string) {
	switch kind := t.Kind(); {
	case t.Implements(reflect.TypeFor[encoding.TextMarshaler]()), kind == reflect.String:
		return []string{path + " string"}
	case slices.Contains(within, t):
		return []string{path + " again"}
	case kind == reflect.Pointer:
		return fields(path, t.Elem(), within)
	case kind == reflect.Slice:
		return fields(path+"[]", t.Elem(), within)
	case kind == reflect.Map:
		return fields(path+".*", t.Elem(), within)
	case kind == reflect.Bool:
		return []string{path + " boolean"}
	case kind == reflect.Interface:
		return []string{path + " any"}
	case kind != reflect.Struct:
		return []string{path + " number"}
	}
	for f := range t.Fields() {
		switch name, _, _ := strings.Cut(f.Tag.Get("json"), ","); {
		case f.Anonymous && name == "":
			lines = append(lines, fields(path, f.Type, within)...)
		case f.IsExported() && name != "-":
			lines = append(lines, fields(path+"."+cmp.Or(name, f.Name), f.Type, append(within, t))...)
		}
	}
	return lines
}

// Opens fails unless the fixture of each version of a format is read whole: all that it holds must be in what
// is written of it again. Replacements are pairs of texts, for what a fixture must not hold.
func Opens[T any](t *testing.T, name string, format statefile.Format[T], replacements ...string) {
	t.Helper()
	for version := 1; version <= format.Version; version++ {
		path := Path(fmt.Sprintf("formats/%s.v%d.json", name, version))
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		text = []byte(strings.NewReplacer(replacements...).Replace(string(text)))
		value, err := format.Decode(bytes.TrimSpace(text))
		again, failure := format.Encode(value)
		var stored, written map[string]any
		if err = cmp.Or(err, failure, json.Unmarshal(text, &stored), json.Unmarshal(again, &written)); err != nil {
			t.Fatalf("%s: %v", path, err)
		}
		if delete(stored, "version"); !holds(written, stored) {
			t.Errorf("%s came back as: %s", path, again)
		}
	}
}

// holds reports whether one JSON value has all of another.
func holds(whole, part any) bool {
	switch part := part.(type) {
	case map[string]any:
		object, _ := whole.(map[string]any)
		for key, value := range part {
			if !holds(object[key], value) {
				return false
			}
		}
		return true
	case []any:
		list, _ := whole.([]any)
		return slices.EqualFunc(list, part, holds)
	}
	return whole == part
}
