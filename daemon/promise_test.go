package daemon

import (
	"testing"

	"twill/internal/promise"
)

func TestStoredFormatsOpen(t *testing.T) {
	promise.Opens(t, "network", savedFormat)
}
