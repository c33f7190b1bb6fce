package servicefile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// countValues estimates, without parsing, how many values a text holds. The parser takes some
// hundreds of bytes for each, however short it is, so a limit on the text's size bounds little.
func countValues(text []byte) (count int) {
	for _, mark := range []string{",", ":", "[", "{", "?", "- ", "-\t", "-\r", "-\n"} {
		count += bytes.Count(text, []byte(mark))
	}
	return count
}

// eachDocument visits the documents of a file as trees that know their lines. Like kubectl, it reads
// JSON for as long as the file is that, since YAML has neither all of JSON's escapes nor its streams.
func eachDocument(file string, text []byte, visit func(*yaml.Node) error) error {
	for line := 1; ; {
		const space = " \t\r\n"
		value := bytes.TrimLeft(bytes.TrimPrefix(bytes.TrimLeft(text, space), []byte("---")), space)
		var raw json.RawMessage
		isCollection := bytes.HasPrefix(value, []byte("{")) || bytes.HasPrefix(value, []byte("["))
		if !isCollection || json.NewDecoder(bytes.NewReader(value)).Decode(&raw) != nil {
			linesBefore := strings.NewReader(strings.Repeat("\n", line-1))
			return eachYAML(file, io.MultiReader(linesBefore, bytes.NewReader(text)), visit)
		}
		start := len(text) - len(value)
		tree := jsonTree{
			tokens: json.NewDecoder(bytes.NewReader(raw)),
			text:   raw,
			line:   line + bytes.Count(text[:start], []byte("\n")),
		}
		tree.tokens.UseNumber()
		if err := visit(tree.next()); err != nil {
			return err
		}
		text, line = text[start+len(raw):], tree.line
	}
}

func eachYAML(file string, text io.Reader, visit func(*yaml.Node) error) error {
	for parser := yaml.NewDecoder(text); ; {
		var document yaml.Node
		if err := parser.Decode(&document); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return syntaxError(file, err)
		}
		if err := visit(document.Content[0]); err != nil {
			return err
		}
	}
}

func syntaxError(file string, err error) error {
	reason, line := strings.TrimPrefix(err.Error(), "yaml: "), 0
	if m := regexp.MustCompile(`^line (\d+): (.*)`).FindStringSubmatch(reason); m != nil {
		line, _ = strconv.Atoi(m[1])
		reason = m[2]
	}
	return &Error{File: file, Line: line, Reason: "not valid YAML or JSON: " + reason}
}

// A jsonTree turns one valid JSON value into the nodes that YAML's parser would give.
type jsonTree struct {
	tokens *json.Decoder
	text   []byte
	// line and offset are those of the last token's end.
	line   int
	offset int64
}

func (t *jsonTree) token() json.Token {
	token, _ := t.tokens.Token() // The text is known to be valid.
	end := t.tokens.InputOffset()
	t.line += bytes.Count(t.text[t.offset:end], []byte("\n"))
	t.offset = end
	return token
}

func (t *jsonTree) next() *yaml.Node {
	token := t.token()
	n := &yaml.Node{Kind: yaml.ScalarNode, Line: t.line}
	switch token := token.(type) {
	case json.Delim:
		n.Kind = yaml.SequenceNode
		if token == '{' {
			n.Kind = yaml.MappingNode
		}
		for t.tokens.More() {
			n.Content = append(n.Content, t.next())
		}
		t.token()
	case string:
		n.Value, n.Style = token, yaml.DoubleQuotedStyle
	case nil:
		n.Value = "null"
	default:
		n.Value = fmt.Sprint(token)
	}
	return n
}
