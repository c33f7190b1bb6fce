package kubeapi_test

import (
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"

	"twill/internal/control/kubeapi"
	"twill/internal/lab/kubetest"
	"twill/subnet"
)

// These are what a balancer does that has no server left, and what an address does that leads nowhere.
func TestAServerThatNeverAnswersIsDown(t *testing.T) {
	for name, failure := range map[string]error{
		"closed":    io.EOF,
		"reset":     &net.OpError{Op: "read", Err: syscall.ECONNRESET},
		"timed out": &net.OpError{Op: "dial", Err: os.ErrDeadlineExceeded},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				server, reports := kubetest.New(t), make(chan error, 1000)
				server.Fail(failure)
				go kubeapi.Informer[*corev1.Node, string]{
					Group:    server.Client.Core,
					Resource: "nodes",
					Example:  new(corev1.Node),
					Trim:     (*corev1.Node).GetName,
					Apply:    func(kubeapi.Change[string]) {},
					Report:   func(err error) { reports <- err },
				}.Run(t.Context(), server.Client)
				expect := func(when string, within time.Duration, want error) {
					t.Helper()
					time.Sleep(within)
					last := errors.New("nothing")
					for len(reports) > 0 {
						last = <-reports
					}
					if !errors.Is(last, want) {
						t.Fatalf("%s: the last report is %v, want %v", when, last, want)
					}
				}
				expect("at the start", time.Second, subnet.ErrUnreachable)
				server.Fail(nil)
				expect("once it answers", time.Minute, nil)
				server.Fail(failure)
				expect("under a watch", time.Second, subnet.ErrUnreachable)
			})
		})
	}
}
