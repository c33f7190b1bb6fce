package plugin

import (
	"context"
	"errors"
	"time"

	"twill/internal/node/layout"
	"twill/internal/node/localapi"
	"twill/internal/node/pods"
)

const (
	// restartWait is how long an ADD waits for a daemon that is absent or starting.
	restartWait = 3 * time.Second
	// answerWait bounds one request. Host ports may wait behind the load of a large cluster's services.
	answerWait = 30 * time.Second
	// nudgeWait is all that a DEL gives the daemon, which finds the change by itself anyway.
	nudgeWait = time.Second
)

// askNetwork returns the node's network, or the daemon's reason for having none.
func askNetwork(p layout.Paths, patience time.Duration) (localapi.Network, error) {
	ctx, cancel := context.WithTimeout(context.Background(), answerWait)
	defer cancel()
	for deadline := time.Now().Add(patience); ; time.Sleep(restartWait / 100) {
		network, err := localapi.Get[localapi.Network](ctx, p.Socket(), localapi.PathNetwork)
		refusal, refused := errors.AsType[*localapi.Error](err)
		if err == nil || refused && !refusal.Starting || time.Now().After(deadline) {
			return network, err
		}
	}
}

// awaitHostPorts returns once the pod's host ports work.
func awaitHostPorts(p layout.Paths, a pods.Attachment, patience time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	_, err := localapi.Get[struct{}](ctx, p.Socket(), localapi.PathHostPorts+a.Veth())
	return err
}

// awaitPolicy returns once the kernel has the pod's rules.
func awaitPolicy(p layout.Paths, a pods.Attachment) error {
	ctx, cancel := context.WithTimeout(context.Background(), answerWait)
	defer cancel()
	_, err := localapi.Get[struct{}](ctx, p.Socket(), localapi.PathIsolate+a.Veth())
	return err
}

// nudgeDaemon tells a running daemon that a pod with host ports has gone.
func nudgeDaemon(p layout.Paths, a pods.Attachment) { _ = awaitHostPorts(p, a, nudgeWait) }
