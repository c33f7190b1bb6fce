// Package isolation holds network policy to its contract, with real packets.
package isolation

import (
	"testing"

	"twill/internal/lab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }
