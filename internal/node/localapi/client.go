package localapi

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"syscall"
	"time"
)

// ErrNoDaemon reports that nothing listens on the socket.
var ErrNoDaemon = errors.New("the twill daemon is not running")

// ErrSilent reports a daemon that holds its socket, and gave no answer by the deadline.
var ErrSilent = errors.New("the twill daemon does not answer")

// maxAnswer is far above the status of the largest cluster.
const maxAnswer = 256 << 20

// Get asks the daemon at socket for path. A refusal by the daemon is an *Error.
//
// It speaks HTTP/1.0 itself, where an answer is simply all that precedes the end of the stream:
// net/http would double the size of the CNI binary and lengthen every pod's start.
func Get[T any](ctx context.Context, socket, path string) (value T, err error) {
	body, err := GetText(ctx, socket, path)
	if err != nil {
		return value, err
	}
	if err := json.Unmarshal(body, &value); err != nil {
		return value, fmt.Errorf("read the twill daemon's answer: %w", err)
	}
	return value, nil
}

// GetText is Get for an answer that need not be JSON.
func GetText(ctx context.Context, socket, path string) ([]byte, error) {
	answer, err := exchange(ctx, socket, "GET "+path+" HTTP/1.0\r\n\r\n")
	// The kernel refuses with EAGAIN once too many connections wait for a daemon that accepts none.
	late := err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded)
	if late && !errors.Is(err, ErrNoDaemon) || errors.Is(err, syscall.EAGAIN) {
		return nil, fmt.Errorf("%w on %s", ErrSilent, socket)
	}
	if err != nil {
		return nil, err
	}
	return parseAnswer(answer)
}

func exchange(ctx context.Context, socket, request string) ([]byte, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED) {
		return nil, fmt.Errorf("%w: nothing listens on %s", ErrNoDaemon, socket)
	}
	if errors.Is(err, fs.ErrPermission) {
		return nil, fmt.Errorf("reach the twill daemon: %w; only root may", err)
	}
	if err != nil {
		return nil, fmt.Errorf("reach the twill daemon: %w", err)
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })()

	if _, err := io.WriteString(conn, request); err != nil {
		return nil, fmt.Errorf("ask the twill daemon: %w", err)
	}
	answer, err := io.ReadAll(io.LimitReader(conn, maxAnswer))
	if err != nil {
		return nil, fmt.Errorf("wait for the twill daemon: %w", err)
	}
	return answer, nil
}

func parseAnswer(answer []byte) ([]byte, error) {
	head, body, complete := bytes.Cut(answer, []byte("\r\n\r\n"))
	if !complete {
		return nil, errors.New("the twill daemon hung up without an answer")
	}
	line, _, _ := bytes.Cut(head, []byte("\r\n"))
	if _, status, _ := bytes.Cut(line, []byte(" ")); !bytes.HasPrefix(status, []byte("200")) {
		refusal := new(Error)
		if json.Unmarshal(body, refusal) != nil || refusal.Reason == "" {
			refusal.Reason = fmt.Sprintf("the twill daemon answered %q; it may be an older release", status)
		}
		return nil, refusal
	}
	return body, nil
}
