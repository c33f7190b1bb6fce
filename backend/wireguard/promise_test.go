package wireguard

import (
	"testing"

	"twill/internal/promise"
)

func TestStoredFormatsOpen(t *testing.T) {
	promise.Opens(t, "wireguard", keyFormat)
}
