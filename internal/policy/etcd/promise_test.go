package etcd

import (
	"testing"

	"twill/internal/lab/promise"
)

func TestStoredFormatsOpen(t *testing.T) {
	promise.Opens(t, "policy", policyFormat)
	promise.Opens(t, "namespace", namespaceFormat)
	promise.Opens(t, "published-pod", podFormat)
	promise.Opens(t, "published", markerFormat)
	promise.Opens(t, "census", censusFormat)
}
