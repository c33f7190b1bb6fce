// Package servicefile reads services from YAML or JSON: twill's own short form, and Kubernetes'
// Service and EndpointSlice.
package servicefile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"twill/svc"
)

// MaxSize is the largest file that is read: ten times what 30,000 services of five endpoints take.
const MaxSize = 128 << 20

// A Set is the services of one or more files.
type Set struct {
	Drafts []svc.Draft
	// Notes says what was understood but has no effect.
	Notes []string

	origins []origin
	byID    map[svc.ID]int
	slices  []slice
	// skipped holds the Kubernetes Services that have nothing to route.
	skipped map[svc.ID]bool
}

// A place is a document, or a part of one.
type place struct {
	file string
	node *yaml.Node
	// field is the path to the part within its document.
	field string
}

// An origin is where a draft came from.
type origin struct {
	place
	// rename gives the document's name for a field of the model, if it has other names.
	rename func(document place, field string) string
	// publishUnready counts every endpoint as ready.
	publishUnready bool
	// endpoints holds where each endpoint came from, if that was another document.
	endpoints []place
}

// An Error is a fault in a file.
type Error struct {
	File string
	Line int
	// Field is empty for a fault in the syntax, or in a document as a whole.
	Field  string
	Reason string
}

func (e *Error) Error() string {
	text := e.File
	if e.Line > 0 {
		text += ":" + strconv.Itoa(e.Line)
	}
	if e.Field != "" {
		text += ": " + e.Field
	}
	return text + ": " + e.Reason
}

func (p place) fault(format string, args ...any) error {
	return &Error{p.file, p.node.Line, p.field, fmt.Sprintf(format, args...)}
}

// Read adds a file's documents to the set.
func (s *Set) Read(name string, r io.Reader) error {
	data, err := io.ReadAll(io.LimitReader(r, MaxSize+1))
	if err != nil {
		return fmt.Errorf("read %s: %w", name, err)
	}
	if len(data) > MaxSize {
		return &Error{File: name, Reason: fmt.Sprintf("larger than the limit of %d MiB; split it", MaxSize>>20)}
	}
	// Aliases let a small file stand for a huge one.
	d := newDecoder(4*len(data) + 1<<20)
	for parser := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var document yaml.Node
		if err := parser.Decode(&document); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return syntaxError(name, err)
		}
		if err := s.add(d, place{file: name, node: document.Content[0]}, true); err != nil {
			return err
		}
	}
}

func syntaxError(name string, err error) error {
	reason, line := strings.TrimPrefix(err.Error(), "yaml: "), 0
	if m := regexp.MustCompile(`^line (\d+): (.*)`).FindStringSubmatch(reason); m != nil {
		line, _ = strconv.Atoi(m[1])
		reason = m[2]
	}
	return &Error{File: name, Line: line, Reason: "not valid YAML or JSON: " + reason}
}

// add takes in one document. At the top, that may be a list of them.
func (s *Set) add(d *decoder, p place, top bool) error {
	p.node = resolve(p.node)
	kind := p.at("kind")
	switch items := p.node; {
	case isNull(p.node):
		return nil
	case top && (items.Kind == yaml.SequenceNode || kind.node.Value == "List"):
		if items.Kind != yaml.SequenceNode {
			if items = p.at("items").node; items.Kind != yaml.SequenceNode {
				return p.at("items").fault("want a list")
			}
		}
		for _, item := range items.Content {
			if err := s.add(d, place{file: p.file, node: item}, false); err != nil {
				return err
			}
		}
		return nil
	case !p.has("kind"):
		return s.addOwn(d, p)
	case kind.node.Value == "Service":
		return s.addKubeService(d, p)
	case kind.node.Value == "EndpointSlice":
		return s.addSlice(d, p)
	}
	return kind.fault("%q cannot be applied; twill takes Service and EndpointSlice", kind.node.Value)
}

func (s *Set) append(draft svc.Draft, o origin) error {
	id := draft.Service.ID()
	if first, twice := s.byID[id]; twice {
		return o.fault("service %q is already defined at %s:%d", id, s.origins[first].file, s.origins[first].node.Line)
	}
	if s.byID == nil {
		s.byID = map[svc.ID]int{}
	}
	s.byID[id] = len(s.Drafts)
	s.Drafts, s.origins = append(s.Drafts, draft), append(s.origins, o)
	return s.Locate(len(s.Drafts)-1, draft.Service.Validate())
}

// Finish joins each slice to its service, once all files are read.
func (s *Set) Finish() error {
	for _, sl := range s.slices {
		if err := s.join(sl); err != nil {
			return err
		}
	}
	for i := range s.Drafts {
		if err := s.Locate(i, s.Drafts[i].Service.Validate()); err != nil {
			return err
		}
		if o := s.origins[i]; len(o.endpoints) > 0 {
			s.Drafts[i].Service.Selector = nil
		} else if o.rename != nil && o.has("spec.selector") && s.Drafts[i].Service.Selector == nil {
			s.Notes = append(s.Notes, o.at("spec.selector").fault("has no effect beside a named targetPort; give its number, or add the EndpointSlices").Error())
		}
	}
	if len(s.Drafts)+len(s.skipped) == 0 {
		return errors.New("the input holds no service")
	}
	return nil
}

// Locate adds file, line and field to an error about one of the drafts. It keeps nil.
func (s *Set) Locate(draft int, err error) error {
	if err == nil {
		return nil
	}
	o := s.origins[draft]
	fault, ok := errors.AsType[*svc.FieldError](err)
	if !ok {
		return o.fault("%v", err)
	}
	var endpoint int
	if n, _ := fmt.Sscanf(fault.Field, "endpoints[%d]", &endpoint); n == 1 && endpoint < len(o.endpoints) {
		return o.endpoints[endpoint].fault("%s", fault.Reason)
	}
	field := fault.Field
	if o.rename != nil {
		field = o.rename(o.place, field)
	}
	return o.at(field).fault("%s", fault.Reason)
}

// at returns the place of a field such as "ports[1].name". Its node is that of the longest part of
// the path that the document has.
func (p place) at(path string) place {
	p.field = strings.TrimPrefix(p.field+"."+path, ".")
	for _, step := range strings.FieldsFunc(path, func(r rune) bool { return strings.ContainsRune(".[]", r) }) {
		next := child(p.node, step)
		if next == nil {
			break
		}
		p.node = resolve(next)
	}
	return p
}

// has reports whether the document has a field such as "spec.selector".
func (p place) has(path string) bool {
	parent := path[:max(strings.LastIndexByte(path, '.'), 0)]
	return p.at(path).node != p.at(parent).node
}

func child(n *yaml.Node, step string) *yaml.Node {
	if i, err := strconv.Atoi(step); err == nil && n.Kind == yaml.SequenceNode && i < len(n.Content) {
		return n.Content[i]
	}
	for i := 0; n.Kind == yaml.MappingNode && i < len(n.Content); i += 2 {
		if n.Content[i].Value == step {
			return n.Content[i+1]
		}
	}
	return nil
}
