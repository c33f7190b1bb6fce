// Package engines holds each service engine to one law: the kernel depends on the services alone,
// not on the changes that led to them.
package engines

import (
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/nftables"
	"pgregory.net/rapid"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/lab/svctest"
	"twill/internal/linux/bridge"
	"twill/internal/linux/netns"
	"twill/internal/netfilter/firewall"
	"twill/svc"
	"twill/svc/ipvs"
	"twill/svc/nft"
	"twill/svc/userspace"
)

func TestMain(m *testing.M) { labtest.Main(m) }

// A step sets one service, or deletes it if it has no ports, and may then restart the engine.
type step struct {
	Service svc.Service
	Restart bool
}

func TestKernelIsWhatAFreshStartMakes(t *testing.T) {
	labtest.Check(t, flag.Set("rapid.checks", fmt.Sprint(100/labtest.Slowdown())))
	labtest.Engines(t, func(t *testing.T, engine string) {
		rapid.Check(t, func(t *rapid.T) {
			steps := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) step {
				s := step{svctest.Service().Draw(t, "service"), rapid.IntRange(0, 9).Draw(t, "restart") == 9}
				if rapid.IntRange(0, 4).Draw(t, "delete") == 4 {
					s.Service.Ports = nil
				}
				return s
			}), 1, 20).Draw(t, "steps")

			var changed, fresh []string
			table := svc.NewTable()
			if err := errors.Join(
				onNode(engine, func(n *node) (err error) { changed, err = n.replay(table, steps); return err }),
				onNode(engine, func(n *node) (err error) { fresh, err = n.replay(table, nil); return err }),
			); err != nil {
				t.Fatal(err)
			}
			if diff := cmp.Diff(fresh, changed); diff != "" {
				t.Fatalf("a fresh start (-) and the changes (+) differ:\n%s", diff)
			}
		})
	})
}

// That is far more than a socket's usual buffer holds.
func TestThousandsOfServicesInOneTransaction(t *testing.T) {
	labtest.NeedEngine(t, "nftables")
	labtest.NeedRoot(t)
	table := svc.NewTable()
	for n := range 10_000 {
		s := svctest.Numbered(n, 5)
		table.Set(s.ID(), s.Created, s.Routes(svctest.Node()))
	}
	labtest.Check(t, onNode("nftables", func(n *node) error { return n.restart(table) }))
}

type node struct {
	name, stateDir string
	firewall       *firewall.Firewall
	engine         svc.Engine
}

func onNode(engine string, use func(*node) error) error {
	ns, err := netns.New()
	if err != nil {
		return err
	}
	defer ns.Close()
	dir, err := os.MkdirTemp(lab.Scratch, "")
	if err != nil {
		return err
	}
	return ns.Do(func() error {
		if _, err := bridge.Ensure(svctest.Node().Subnets, 1400, nil); err != nil {
			return err
		}
		n := &node{name: engine, stateDir: dir}
		defer n.stop()
		return use(n)
	})
}

func (n *node) stop() {
	if n.engine != nil {
		n.engine.Close()
		n.firewall.Close()
	}
}

func (n *node) restart(table *svc.Table) error {
	if err := n.open(); err != nil {
		return err
	}
	table.Changes()
	return n.engine.Sync(table.Routes())
}

func config() firewall.Config {
	marks, _ := firewall.MarksIn(firewall.DefaultMarkMask)
	return firewall.Config{
		Networks:        []netip.Prefix{netip.MustParsePrefix("10.244.0.0/16"), netip.MustParsePrefix("fd00:10:244::/56")},
		Subnets:         svctest.Node().Subnets,
		ServiceNetworks: []netip.Prefix{netip.MustParsePrefix("10.96.0.0/12")},
		MTU:             1400,
		Marks:           marks,
		Masquerade:      true,
	}
}

// open replaces the engine by one that has yet to look at the kernel.
func (n *node) open() (err error) {
	n.stop()
	subnets, marks := config().Subnets, config().Marks
	if n.firewall, err = firewall.New(config()); err != nil {
		return err
	}
	switch n.name {
	case "nftables":
		n.engine = nft.New(n.firewall)
	case "userspace":
		n.engine = userspace.New(n.firewall, userspace.Config{Subnets: subnets})
	default:
		if n.engine, err = ipvs.New(n.firewall, ipvs.Config{StateDir: n.stateDir, Subnets: subnets, Marks: marks}); err != nil {
			n.engine = nil
			return err
		}
	}
	return nil
}

// replay starts an engine on a table, applies steps, and returns what the kernel then holds.
func (n *node) replay(table *svc.Table, steps []step) ([]string, error) {
	if err := n.restart(table); err != nil {
		return nil, err
	}
	for i, s := range steps {
		table.Set(s.Service.ID(), s.Service.Created, s.Service.Routes(svctest.Node()))
		apply := func() error { return n.engine.Update(table.Changes()) }
		if s.Restart {
			apply = func() error { return n.restart(table) }
		}
		if err := apply(); err != nil {
			return nil, fmt.Errorf("step %d: %w", i, err)
		}
	}
	// Drains end at once, as there are no connections.
	if err := n.engine.Tend(time.Now().Add(time.Hour)); err != nil {
		return nil, err
	}
	lines, err := labtest.Rules(n.name)
	if err != nil || n.name == "userspace" {
		return lines, err
	}
	return lines, n.checkRestartWritesNothing(table)
}

func (n *node) checkRestartWritesNothing(table *svc.Table) error {
	conn := new(nftables.Conn)
	before, err := conn.GetGen()
	if err = errors.Join(err, n.restart(table)); err != nil {
		return err
	}
	after, err := conn.GetGen()
	if err == nil && after.ID != before.ID {
		return errors.New("a restart with nothing changed wrote to nftables")
	}
	return err
}
