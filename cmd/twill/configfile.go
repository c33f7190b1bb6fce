package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"
)

// flagsFromFile gives each flag that is not yet set its value in a YAML file. A list repeats a flag.
func flagsFromFile(flags *pflag.FlagSet, path string) error {
	file, err := os.Open(path)
	if err != nil {
		return fmt.Errorf("--config: %w", err)
	}
	defer file.Close()
	var document yaml.Node
	decoder := yaml.NewDecoder(file)
	if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
		return nil
	} else if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	top := document.Content[0]
	if top.Kind != yaml.MappingNode || !errors.Is(decoder.Decode(new(yaml.Node)), io.EOF) {
		return fmt.Errorf("%s:%d: want one document of lines such as `ip-masq: true`", path, top.Line)
	}
	seen := map[string]bool{}
	for pair := range slices.Chunk(top.Content, 2) {
		name := pair[0].Value
		err := errors.New("given twice")
		if !seen[name] {
			seen[name], err = true, setFromNode(flags, name, pair[1])
		}
		if err != nil {
			return fmt.Errorf("%s:%d: %q: %w", path, pair[0].Line, name, err)
		}
	}
	return nil
}

func setFromNode(flags *pflag.FlagSet, name string, node *yaml.Node) error {
	flag := flags.Lookup(name)
	if flag == nil || name == "config" {
		return errors.New("no such setting; `twill daemon --help` lists them")
	}
	if flag.Changed {
		return nil
	}
	items := []*yaml.Node{node}
	if node.Kind == yaml.SequenceNode {
		items = node.Content
	}
	for _, item := range items {
		var text string
		if name == "cni-chain" && item.Kind == yaml.MappingNode {
			// A plugin's entry is JSON, which YAML takes for one of its own objects unless it is quoted.
			var entry map[string]any
			err := item.Decode(&entry)
			asJSON, failure := json.Marshal(entry)
			if err = errors.Join(err, failure); err != nil {
				return err
			}
			text = string(asJSON)
		} else if item.Decode(&text) != nil || item.ShortTag() == "!!null" {
			return errors.New("want a value, or a list of values")
		}
		if err := flag.Value.Set(text); err != nil {
			return err
		}
	}
	flag.Changed = true
	return nil
}
