package routing

import (
	"testing"

	"twill/internal/promise"
)

func TestStoredFormatsOpen(t *testing.T) {
	promise.Opens(t, "services", savedFormat)
}
