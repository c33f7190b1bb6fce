package source

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"time"

	"twill/internal/reconcile/loop"
	"twill/internal/reconcile/publish"
)

// A PolicySwitch publishes whether the operator wants network policy. It follows a file, so that a manifest of its own
// can turn policy on without a change to the DaemonSet.
type PolicySwitch struct {
	path   string
	preset bool
	on     publish.Var[bool]
	loop   *loop.Loop
}

// NewPolicySwitch returns one that is at a preset while there is no file, or no path.
func NewPolicySwitch(env *loop.Env, path string, preset bool) *PolicySwitch {
	s := &PolicySwitch{path: path, preset: preset}
	options := loop.Options{Name: "policy-switch", Part: env.Health.Warning("policies"), Sync: s.sync}
	if path != "" {
		options.Every = time.Second
	}
	s.loop = env.New(options)
	return s
}

// On keeps its last value, or stays unknown, while the file cannot be understood.
func (s *PolicySwitch) On() *publish.Value[bool] { return &s.on.Value }

// Run works until the context ends.
func (s *PolicySwitch) Run(ctx context.Context) error { return s.loop.Run(ctx) }

func (s *PolicySwitch) sync(context.Context) error {
	// The kubelet makes the file a link, which may lead nowhere for an instant. That must not turn policy off.
	if _, err := os.Lstat(s.path); errors.Is(err, fs.ErrNotExist) {
		s.on.Set(s.preset)
		return nil
	}
	text, err := os.ReadFile(s.path)
	word := strings.TrimSpace(string(text))
	switch {
	case err != nil:
		return fmt.Errorf("whether network policy is on cannot be read: %w; correct --network-policy-file", err)
	case word != "on" && word != "off":
		return fmt.Errorf("%s says %.20q of network policy; write on or off, on Kubernetes in the ConfigMap twill-policy", s.path, word)
	}
	s.on.Set(word == "on")
	return nil
}
