package etcd

import (
	"encoding/json"
	"fmt"
	"strings"
	"sync"
	"testing"
)

func TestManyWritersLoseNoEditOfTheConfig(t *testing.T) {
	const writers = 40
	f := start(t, ipv4)
	var wg sync.WaitGroup
	for i := range writers {
		wg.Go(func() {
			err := New(f.Store).EditConfig(t.Context(), false, func(text []byte) ([]byte, error) {
				return fmt.Appendf(nil, `{"Writer%d":true,%s`, i, text[1:]), nil
			})
			if err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	text, err := New(f.Store).Config(t.Context())
	if got := strings.Count(string(text), "Writer"); got != writers || !json.Valid(text) {
		t.Errorf("%d of %d edits are in %s: %v", got, writers, text, err)
	}
}
