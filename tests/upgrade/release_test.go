// Package upgrade takes a cluster from the last release to the binaries under test.
package upgrade

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"twill/internal/lab/labtest"
)

// released is the commit of the last release.
const released = "a99d9ac7e351027cbe2fb966445fcf5bd938b3a3"

var (
	errNoHistory = errors.New("git, or the released commit " + released + ", is missing; use a clone with its history")
	// releasedBin is the folder of the release's binaries. It is empty where there is no history.
	releasedBin string
)

func TestMain(m *testing.M) {
	// This comes before the sandbox, in which Go could fetch no module.
	var err error
	if releasedBin, err = buildRelease(); err != nil && !errors.Is(err, errNoHistory) {
		fmt.Fprintln(os.Stderr, "build the last release:", err)
		os.Exit(1)
	}
	labtest.Main(m)
}

// buildRelease returns the folder of the release's binaries, which it builds once for each user.
func buildRelease() (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	bin := filepath.Join(cache, "twill-tests", released)
	if _, err := os.Stat(bin); err == nil {
		return bin, nil
	}
	if exec.Command("git", "cat-file", "-e", released).Run() != nil {
		return "", errNoHistory
	}
	if err := os.MkdirAll(filepath.Dir(bin), 0o755); err != nil {
		return "", err
	}
	source, err := os.MkdirTemp(filepath.Dir(bin), "source")
	if err != nil {
		return "", err
	}
	defer func() { _ = os.RemoveAll(source) }()
	archive := filepath.Join(source, "release.tar")
	for _, cmd := range []*exec.Cmd{
		exec.Command("git", "-C", "../..", "archive", "-o", archive, released),
		exec.Command("tar", "-C", source, "-xf", archive),
		exec.Command("go", "build", "-C", source, "-ldflags", "-X main.stamp="+released, "-o", "bin/", "./cmd/..."),
	} {
		cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOFLAGS=-trimpath -buildvcs=false")
		if out, err := cmd.CombinedOutput(); err != nil {
			return "", fmt.Errorf("%s: %w\n%s", cmd, err, out)
		}
	}
	// Another run may have finished first.
	if err := os.Rename(filepath.Join(source, "bin"), bin); err != nil && !errors.Is(err, os.ErrExist) {
		return "", err
	}
	return bin, nil
}
