// Package bringup is the steps of init, join and restore. Each ends with the machine serving pods.
package bringup

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"golang.org/x/sync/errgroup"

	"twill/daemon"
	"twill/internal/control/server"
	"twill/internal/linux/uplink"
	"twill/internal/node/layout"
	"twill/internal/node/localapi"
	"twill/internal/provision/setup"
	"twill/subnet"
)

const (
	// readyPatience is how long a machine that was just set up may take to serve pods.
	readyPatience = 2 * time.Minute
	// statusPatience is how long its daemon may take to answer.
	statusPatience = 30 * time.Second
)

// Progress hears what the operator should be told on the way.
type Progress interface {
	// Founded says that a new cluster has its first server.
	Founded(server netip.Addr, network subnet.Config)
	// TokenUnused says why a member goes on with the credential that it has.
	TokenUnused(why error)
	// Waiting says what has kept the node from being ready for a while.
	Waiting(why string)
	// Voting says how many servers there are, now that this one has caught up.
	Voting(servers int)
}

// A Node is a machine to bring up.
type Node struct {
	daemon.Config
	// Flags holds the daemon's flags that are to be kept in ConfigFile.
	Flags      map[string][]string
	ConfigFile string
	// Foreground runs the machine's parts in this process, and not as systemd units. Init, Join and
	// Restore then return only when their context ends.
	Foreground bool
	Progress   Progress
}

// CheckStart refuses what could not be started. paths holds the files that the daemon opens, by flag.
func (n *Node) CheckStart(paths map[string]*string) error {
	if err := n.Check(); err != nil {
		return setup.FlagErrorf("%w", err)
	}
	if n.Foreground {
		return nil
	}
	if usual := layout.Default().StateDir; n.Paths.StateDir != usual || n.ConfigFile != setup.ConfigPath(usual) {
		return setup.FlagErrorf("the systemd units use the usual --state-dir and --config; leave those out, or pass --foreground")
	}
	for name, path := range paths {
		if err := setup.CheckVisible(*path); err != nil {
			return setup.FlagErrorf("--%s: %w", name, err)
		}
	}
	return setup.CheckUnits()
}

// External reports whether the machine is to use the operator's own etcd.
func (n *Node) External() bool { return !n.UsesDefaultStore() || n.Flags["etcd-endpoints"] != nil }

func (n *Node) disk() server.Disk { return server.In(n.Paths.StateDir) }

// machine chooses a server's address as the daemon chooses its uplink, toward other servers if there are any.
func (n *Node) machine(toward ...netip.Addr) (setup.Machine, error) {
	m := setup.Machine{StateDir: n.Paths.StateDir, Name: n.NodeName}
	var err error
	if m.Address, err = n.Address(toward...); err != nil {
		return m, err
	}
	if own, err := uplink.Has([]netip.Addr{m.Address}); own || err != nil {
		return m, err
	}
	// The public address is that of a NAT, and the uplink has the one to listen at.
	inside := n.Config
	inside.PublicIP, inside.PublicIPv6 = netip.Addr{}, netip.Addr{}
	m.Private, err = inside.Address(append(toward, m.Address)...)
	return m, err
}

func (n *Node) status(ctx context.Context) (localapi.Status, error) {
	ctx, cancel := context.WithTimeout(ctx, statusPatience)
	defer cancel()
	return localapi.Get[localapi.Status](ctx, n.Paths.Socket(), localapi.PathStatus)
}

// runsInForeground reports whether another command runs the node, which this one cannot restart.
func (n *Node) runsInForeground(ctx context.Context) bool {
	if !n.Foreground {
		return false
	}
	_, err := n.status(ctx)
	return err == nil
}

// stopServer ends the machine's server, unless that is the operator's to do.
func (n *Node) stopServer() error {
	if n.Foreground {
		return nil
	}
	return setup.ServerUnit.Remove()
}

// start runs the machine's parts, and calls ready once it serves pods. With afresh, parts that run are restarted.
func (n *Node) start(ctx context.Context, afresh bool, ready func(localapi.Status) error) error {
	changed, err := setup.WriteConfig(n.ConfigFile, n.Flags)
	if err != nil {
		return err
	}
	if n.Foreground {
		if n.runsInForeground(ctx) {
			return n.awaitReady(ctx, ready)
		}
		return n.runHere(ctx, ready)
	}
	if _, err := n.disk().Seat(); err == nil {
		if err := setup.ServerUnit.Start(afresh); err != nil {
			return err
		}
	}
	if changed || afresh {
		// The old daemon must not be taken for the new one.
		if err := setup.DaemonUnit.Stop(); err != nil {
			return err
		}
	}
	if err := setup.DaemonUnit.Start(false); err != nil {
		return err
	}
	return n.awaitReady(ctx, ready)
}

func (n *Node) runHere(ctx context.Context, ready func(localapi.Status) error) error {
	d, err := daemon.New(n.Config)
	if err != nil {
		return err
	}
	g, ctx := errgroup.WithContext(ctx)
	if seat, err := n.disk().Seat(); err == nil {
		g.Go(func() error { return n.superviseServer(ctx) })
		awaitServer(ctx, seat)
	}
	g.Go(func() error { return d.Run(ctx) })
	// The node goes on trying, as it would under systemd.
	if err := n.awaitReady(ctx, ready); err != nil && ctx.Err() == nil {
		n.Log.Warn("the node is not ready", "error", err)
	}
	return g.Wait()
}

// awaitReady tells what the node is waiting for, once that has lasted a while.
func (n *Node) awaitReady(ctx context.Context, ready func(localapi.Status) error) error {
	const quietFor = 5 * time.Second
	start, told := time.Now(), ""
	for {
		status, err := n.status(ctx)
		if err == nil && status.Ready {
			return ready(status)
		}
		if err == nil && len(status.Problems) > 0 {
			err = errors.New(status.Problems[0].Message)
		}
		if err != nil && err.Error() != told && time.Since(start) > quietFor {
			told = err.Error()
			n.Progress.Waiting(told)
		}
		if time.Since(start) > readyPatience {
			return fmt.Errorf("the node is set up but not ready: %w\n"+
				"It keeps trying; see `twill status`, and `journalctl -u 'twill*'`", err)
		}
		select {
		case <-ctx.Done():
			return errors.New("interrupted; the same command can be run again")
		case <-time.After(50 * time.Millisecond):
		}
	}
}
