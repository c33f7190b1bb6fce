// Package pkitest makes certificates for tests.
package pkitest

import (
	"cmp"
	"crypto/x509/pkix"
	"encoding/json"
	"os"
	"path/filepath"
	"testing"
	"time"

	"twill/internal/control/pki"
)

// Expiring returns a file with a certificate that ends within a second, and its key.
func Expiring(t testing.TB) string {
	t.Helper()
	authority, err := pki.NewAuthority("test")
	if err != nil {
		t.Fatal(err)
	}
	cert, err := authority.Issue(pkix.Name{CommonName: "node"}, authority.Key.Public(), time.Second)
	key, failure := pki.EncodeKey(authority.Key)
	if err = cmp.Or(err, failure); err != nil {
		t.Fatal(err)
	}
	path := filepath.Join(t.TempDir(), "node.pem")
	if err := os.WriteFile(path, append(pki.EncodeCert(cert), key...), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// AuthorityJSON returns a new authority, with its key, as a JSON string.
func AuthorityJSON(t testing.TB) string {
	t.Helper()
	authority, err := pki.NewAuthority("test")
	text, failure := json.Marshal(authority)
	if err = cmp.Or(err, failure); err != nil {
		t.Fatal(err)
	}
	return string(text)
}
