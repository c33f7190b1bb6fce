package source

import (
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"twill/internal/reconcile/loop"
)

func TestOnlyAClearWordOrNoFileMovesTheSwitch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		env, path := loop.NewEnv(slog.New(slog.DiscardHandler)), filepath.Join(t.TempDir(), "switch")
		write := func(text string) error { return os.WriteFile(path, []byte(text), 0o600) }
		s := NewPolicySwitch(env, path, false)
		expect := func(when string, err error, want bool, problems int) {
			t.Helper()
			time.Sleep(time.Minute)
			synctest.Wait()
			if on, known := s.On().Get(); err != nil || !known || on != want || len(env.Health.Problems()) != problems {
				t.Fatalf("%s (%v): on is %t, with the problems %v", when, err, on, env.Health.Problems())
			}
		}
		go func() { _ = s.Run(t.Context()) }()
		expect("no file", nil, false, 0)
		expect("on", write("on\n"), true, 0)
		expect("another word", write("no"), true, 1)
		expect("a broken link", errors.Join(os.Remove(path), os.Symlink("nowhere", path)), true, 1)
		expect("no file again", os.Remove(path), false, 0)
		expect("on again", write("on"), true, 0)
		expect("off", write("off"), false, 0)
	})
}
