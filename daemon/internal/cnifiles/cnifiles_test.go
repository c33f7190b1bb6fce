package cnifiles

import (
	"os"
	"path/filepath"
	"testing"

	"twill/internal/reconcile/repair"
)

func TestAFileThatIsHarmedBetweenItsWriteAndItsStampIsRepaired(t *testing.T) {
	path, files := filepath.Join(t.TempDir(), "subnet.env"), fileSet{}
	harmed := func(path string) error { return os.WriteFile(path, []byte("spoilt"), 0o644) }
	for _, write := range []func(string) error{harmed, writer([]byte("good"))} {
		if err := files.keep(path, nil, write); err != nil {
			t.Fatal(err)
		}
	}
	if text, err := os.ReadFile(path); string(text) != "good" {
		t.Errorf("the file holds %q, %v", text, err)
	}
}

func TestAFileAtRestIsNotRead(t *testing.T) {
	path, files := filepath.Join(t.TempDir(), "subnet.env"), fileSet{}
	writes, repairs := 0, 0
	keep := func() {
		t.Helper()
		witness := func(repair.Kind, string) bool { repairs++; return true }
		if err := files.keep(path, witness, func(path string) error { writes++; return writer([]byte("good"))(path) }); err != nil {
			t.Fatal(err)
		}
	}
	for range 10 {
		keep()
	}
	if writes != 2 || repairs != 0 {
		t.Errorf("%d writes and %d repairs, want the first write, one comparison and no repair", writes, repairs)
	}
	if err := os.Remove(path); err != nil {
		t.Fatal(err)
	}
	keep()
	if _, err := os.Stat(path); err != nil || repairs != 1 {
		t.Errorf("after its removal: %d repairs, %v", repairs, err)
	}
}
