package source

import (
	"testing"

	"twill/internal/lab/promise"
)

func TestStoredFormatsOpen(t *testing.T) {
	promise.Opens(t, "services", savedFormat)
	promise.Opens(t, "policies", policiesFormat)
	promise.Opens(t, "inventory", inventoryFormat)
}
