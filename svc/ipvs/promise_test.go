package ipvs

import (
	"testing"

	"twill/internal/promise"
)

func TestStoredFormatsOpen(t *testing.T) {
	promise.Opens(t, "journal", journalFormat)
}
