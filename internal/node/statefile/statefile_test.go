package statefile

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

type note struct {
	Text string `json:"text"`
}

func TestWriteReportsOnlyRealChanges(t *testing.T) {
	path := filepath.Join(t.TempDir(), "new", "file")
	long := strings.Repeat(".", 100_000)
	for i, step := range []struct {
		data string
		mode os.FileMode
		want bool
	}{{"a", 0o644, true}, {"a", 0o644, false}, {"b", 0o644, true}, {"b", 0o755, true}, {long + "a", 0o755, true}, {long + "a", 0o755, false}, {long + "b", 0o755, true}} {
		changed, err := Write(path, []byte(step.data), step.mode)
		if err != nil || changed != step.want {
			t.Errorf("step %d: Write = %v, %v, want %v", i, changed, err, step.want)
		}
		text, _ := os.ReadFile(path) // What cannot be read differs.
		if info, err := os.Stat(path); err != nil || info.Mode().Perm() != step.mode || string(text) != step.data {
			t.Errorf("step %d: the file does not hold the text with mode %v", i, step.mode)
		}
	}
	if entries, _ := os.ReadDir(filepath.Dir(path)); len(entries) != 1 {
		t.Errorf("the folder holds %v, want only the file", entries)
	}
}

func TestANewerFormatIsNeitherReadNorReplaced(t *testing.T) {
	path := filepath.Join(t.TempDir(), "note.json")
	older, newer := Format[note]{Version: 1}, Format[note]{Version: 2}
	if err := older.Save(path, note{"old"}); err != nil {
		t.Fatal(err)
	}
	if got, err := newer.Load(path); err != nil || got.Text != "old" {
		t.Fatalf("version 2 loading version 1 = %v, %v", got, err)
	}
	if err := newer.Save(path, note{"new"}); err != nil {
		t.Fatal(err)
	}
	if _, err := older.Load(path); !errors.Is(err, ErrNewer) {
		t.Errorf("Load = %v, want ErrNewer", err)
	}
	if err := older.Save(path, note{"old"}); !errors.Is(err, ErrNewer) {
		t.Errorf("Save = %v, want ErrNewer", err)
	}
	if got, _ := os.ReadFile(path); string(got) != `{"version":2,"text":"new"}` {
		t.Errorf("the file holds %s", got)
	}
}

func TestDecodeRefusesDataWithoutAVersion(t *testing.T) {
	for _, data := range []string{``, `{"text":"a"}`, `{"version":1,"te`, `[]`} {
		if got, err := (Format[note]{Version: 1}).Decode([]byte(data)); err == nil {
			t.Errorf("Decode(%q) = %v, want an error", data, got)
		}
	}
}

// The daemon logs a problem, and looks again, whenever its words change.
func TestAFailureReadsTheSameAtEachTry(t *testing.T) {
	folder := t.TempDir()
	for step, path := range map[string]string{
		"rename": folder,
		"create": filepath.Join(folder, strings.Repeat("n", 250)), // The temporary name is too long.
	} {
		_, first := Write(path, []byte("a"), 0o600)
		_, second := Write(path, []byte("a"), 0o600)
		if first == nil || second == nil || first.Error() != second.Error() {
			t.Errorf("%s: got %v, and then %v", step, first, second)
		}
	}
}
