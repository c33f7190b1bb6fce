package probe

import "testing"

func FuzzRequest(f *testing.F) {
	f.Add([]byte(plainAsk + "0123456789abcdef"))
	f.Fuzz(func(t *testing.T, request []byte) {
		answer, _ := answerTo(request)
		if again, _ := answerTo(answer); len(answer) > len(request) || again != nil {
			t.Fatalf("the answer %q is larger than its request, or would itself be answered", answer)
		}
	})
}
