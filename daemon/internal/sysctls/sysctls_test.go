package sysctls

import "testing"

func TestConntrackLimit(t *testing.T) {
	for cores, want := range map[int]int{1: 131072, 8: 262144, 128: 1048576} {
		if got := conntrackLimit(32768, cores); got != want {
			t.Errorf("%d cores: %d, want %d", cores, got, want)
		}
	}
}
