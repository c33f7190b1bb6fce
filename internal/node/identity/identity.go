// Package identity keeps the id by which a node is known, whatever its address and name.
package identity

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"

	"twill/internal/node/statefile"
	"twill/subnet"
)

var format = statefile.Format[file]{Version: 1}

type file struct {
	ID subnet.NodeID `json:"id"`
}

// Path returns the file in a state folder that holds the id.
func Path(stateDir string) string { return filepath.Join(stateDir, "identity.json") }

// Load returns the node's id, or "" if it has none.
func Load(stateDir string) (subnet.NodeID, error) {
	f, err := format.Load(Path(stateDir))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", fmt.Errorf("%w; restore the file, or delete it to join as a new node", err)
	}
	return f.ID, nil
}

// Ensure returns the node's id. A node that has none is given the one suggested, or a new one.
func Ensure(stateDir string, suggested subnet.NodeID) (subnet.NodeID, error) {
	if id, err := Load(stateDir); id != "" || err != nil {
		return id, err
	}
	if suggested == "" {
		suggested = subnet.NodeID(strings.ToLower(rand.Text()))
	}
	return suggested, Save(stateDir, suggested)
}

// Save writes the node's id, unless the file has it.
func Save(stateDir string, id subnet.NodeID) error { return format.Save(Path(stateDir), file{id}) }
