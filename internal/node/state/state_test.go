package state

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"twill/internal/control/store"
	"twill/internal/node/layout"
	"twill/internal/node/statefile"
)

func TestStateKeepsItsIdentityAndNoPassword(t *testing.T) {
	paths := layout.Under(t.TempDir())
	first, err := Open(paths)
	if err != nil {
		t.Fatal(err)
	}
	first.Update(func(s *Saved) { s.Store = store.Settings{Username: "twill", Password: "sesame"} })
	first.Close()
	file := filepath.Join(paths.StateDir, networkFile)
	if text, err := os.ReadFile(file); !strings.Contains(string(text), `"twill"`) || strings.Contains(string(text), "sesame") {
		t.Errorf("the saved state is %s, %v", text, err)
	}
	for content, want := range map[string]error{"cut off": nil, `{"version":2}`: statefile.ErrNewer} {
		if err := os.WriteFile(file, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		second, err := Open(paths)
		if !errors.Is(err, want) || err == nil && second.ID != first.ID {
			t.Errorf("with the saved state %q: %+v, %v", content, second, err)
		}
		if err == nil {
			second.Close()
		}
	}
}
