package etcd

import (
	"strings"
	"testing"
)

func TestALabelThatMissesItsPurposeIsReported(t *testing.T) {
	for _, tc := range []struct{ key, value, want string }{
		{"namespace", "shop-1", ""},
		{"namespace", "", ""},
		{"namespace", "Shop_1", "no NetworkPolicy can isolate"},
		{"port.web", "80", ""},
		{"port.web", "http", "names no port"},
	} {
		_, err := Pod{Name: "p", Labels: map[string]string{tc.key: tc.value}}.Model()
		if (err == nil) != (tc.want == "") || err != nil && !strings.Contains(err.Error(), tc.want) {
			t.Errorf("%s=%s: got %v, want %q", tc.key, tc.value, err, tc.want)
		}
	}
}
