package svc

import "testing"

func TestSelector(t *testing.T) {
	labels := map[string]string{"app": "web", "empty": ""}
	for _, tc := range []struct {
		selector Selector
		want     bool
	}{
		{nil, false}, {Selector{"app": "web"}, true}, {Selector{"app": "we"}, false}, {Selector{"empty": ""}, true}, {Selector{"missing": "*"}, false},
		{Selector{"name": "web-?"}, true}, {Selector{"name": "shop/*"}, true}, {Selector{"name": "web-*", "app": "db"}, false},
	} {
		if got := tc.selector.Matches("shop/web-1", labels); got != tc.want {
			t.Errorf("%v matches: %t, want %t", tc.selector, got, tc.want)
		}
	}
}

func FuzzCheck(f *testing.F) {
	for _, word := range []string{"tcp", "tcp:80", "http", "HTTP:8080/a/b?c", "tcp/path", "http:0"} {
		f.Add(word)
	}
	f.Fuzz(func(t *testing.T, word string) {
		c, err := ParseCheck(word)
		if again, _ := ParseCheck(c.String()); err == nil && again != c {
			t.Fatalf("%q is %+v, and reads back as %+v", word, c, again)
		}
	})
}
