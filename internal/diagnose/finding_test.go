package diagnose

import (
	"os/exec"
	"testing"
)

func TestAWordStaysOneWord(t *testing.T) {
	for _, word := range []string{"plain-1.0/x", "two words", "it's; echo $HOME `id`", "", "*"} {
		if got, err := exec.Command("sh", "-c", Shell("printf '[%%s]' %s", word)).Output(); err != nil || string(got) != "["+word+"]" {
			t.Errorf("%q came back as %q, %v", word, got, err)
		}
	}
}
