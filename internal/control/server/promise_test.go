package server

import (
	"testing"

	"twill/internal/lab/pkitest"
	"twill/internal/lab/promise"
)

func TestStoredFormatsOpen(t *testing.T) {
	promise.Opens(t, "seat", seatFormat, `"AUTHORITY"`, pkitest.AuthorityJSON(t))
	promise.Opens(t, "fenced", fencedFormat)
	promise.Opens(t, "unfenced", unfencedFormat)
}
