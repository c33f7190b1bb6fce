package setup

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"go.yaml.in/yaml/v3"

	"twill/internal/node/layout"
	"twill/internal/node/statefile"
)

// configHeader marks a config file that twill made, and so may remove.
const configHeader = "# The flags of `twill daemon`. Twill made this file, and `twill reset` removes it.\n"

// ConfigPath returns where a node's config goes. A node with its own state folder has it there,
// so that it touches nothing of the machine's.
func ConfigPath(stateDir string) string {
	if stateDir == layout.Default().StateDir {
		return "/etc/twill.yaml"
	}
	return filepath.Join(stateDir, "twill.yaml")
}

// WriteConfig sets flags in a config file, and keeps all else that it holds.
func WriteConfig(path string, flags map[string][]string) (changed bool, err error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		text = []byte(configHeader)
	} else if err != nil {
		return false, err
	}
	var document yaml.Node
	if err := yaml.Unmarshal(text, &document); err != nil {
		return false, fmt.Errorf("%s: %w", path, err)
	}
	top := &yaml.Node{Kind: yaml.MappingNode}
	if len(document.Content) > 0 {
		top, text = document.Content[0], nil
	} else {
		document = *top
		top = &document
	}
	for _, name := range slices.Sorted(maps.Keys(flags)) {
		setValue(top, name, flags[name])
	}
	body, err := yaml.Marshal(&document)
	if err != nil {
		return false, err
	}
	// It may hold a password.
	return statefile.Write(path, append(text, body...), 0o600)
}

func setValue(mapping *yaml.Node, name string, values []string) {
	value := &yaml.Node{Kind: yaml.SequenceNode}
	for _, text := range values {
		item := new(yaml.Node)
		if item.SetString(text); text == "true" || text == "false" {
			item.Tag = "!!bool"
		}
		value.Content = append(value.Content, item)
	}
	if len(values) == 1 {
		value = value.Content[0]
	}
	for pair := range slices.Chunk(mapping.Content, 2) {
		if pair[0].Value == name {
			value.LineComment, pair[1] = pair[1].LineComment, value
			return
		}
	}
	mapping.Content = append(mapping.Content, &yaml.Node{Kind: yaml.ScalarNode, Value: name}, value)
}

// RemoveConfig deletes a config file, unless the operator made it.
func RemoveConfig(path string) error {
	if text, _ := os.ReadFile(path); bytes.HasPrefix(text, []byte(configHeader)) {
		return statefile.Remove(path)
	}
	return nil
}
