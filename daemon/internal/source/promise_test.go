package source

import (
	"testing"

	"twill/internal/lab/promise"
)

func TestStoredFormatsOpen(t *testing.T) {
	promise.Opens(t, "services", savedFormat)
}
