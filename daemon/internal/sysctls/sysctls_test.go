package sysctls

import "testing"

func TestConntrackLimit(t *testing.T) {
	for cores, want := range map[int]int{1: 131072, 8: 262144, 128: 1048576} {
		if got := (Conntrack{}).limit(32768, cores); got != want {
			t.Errorf("%d cores: %d, want %d", cores, got, want)
		}
		if got := (Conntrack{Min: 1 << 21}).limit(32768, cores); got != 1<<21 {
			t.Errorf("%d cores and a minimum of %d: %d", cores, 1<<21, got)
		}
	}
}
