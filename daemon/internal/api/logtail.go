package api

import (
	"bytes"
	"sync"
)

// tailSize is how much of its log a daemon keeps for a support bundle, at the least.
const tailSize = 64 << 10

// A LogTail keeps the end of what is written to it. It is safe for concurrent use.
type LogTail struct {
	mu   sync.Mutex
	text []byte
}

// Write implements io.Writer.
func (t *LogTail) Write(line []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.text) > 2*tailSize {
		_, whole, _ := bytes.Cut(t.text[len(t.text)-tailSize:], []byte("\n"))
		t.text = bytes.Clone(whole)
	}
	t.text = append(t.text, line...)
	return len(line), nil
}

func (t *LogTail) bytes() []byte {
	t.mu.Lock()
	defer t.mu.Unlock()
	return bytes.Clone(t.text)
}
