package server

import (
	"testing"

	"twill/internal/pki/pkitest"
	"twill/internal/promise"
)

func TestStoredFormatsOpen(t *testing.T) {
	promise.Opens(t, "seat", seatFormat, `"AUTHORITY"`, pkitest.AuthorityJSON(t))
}
