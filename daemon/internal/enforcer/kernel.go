package enforcer

import (
	"net/netip"

	"twill/internal/linux/bridge"
	"twill/internal/linux/conntrack"
	"twill/internal/linux/kernel"
	"twill/internal/netfilter/isolation"
	"twill/internal/netfilter/nftable"
	"twill/internal/policy"
	"twill/internal/reconcile/repair"
)

// A Kernel is what the enforcer does to the machine.
type Kernel interface {
	// Open returns tables that call wake when another program has changed nftables.
	Open(c isolation.Config, wake func()) (Tables, error)
	Installed() (some, all bool, err error)
	Remove() error
	// PortOf returns the name of the link that has a name or an alternative name.
	PortOf(veth string) (string, error)
	Pin(veths []string) error
	Unpin() error
	Forget(gone func(netip.Addr) bool) error
}

// Tables is isolation.Tables.
type Tables interface {
	Sync(policy.Ruleset) error
	Update(policy.Delta) error
	TakeNews(repair.Witness) nftable.News
	Close()
}

// Linux returns the real one, whose writer is one of a circle.
func Linux(circle *nftable.Circle) Kernel { return linux{circle} }

type linux struct{ circle *nftable.Circle }

func (linux) Installed() (some, all bool, err error)  { return isolation.Installed() }
func (linux) Remove() error                           { return isolation.Remove() }
func (linux) Pin(veths []string) error                { return bridge.Pin(veths) }
func (linux) Unpin() error                            { return bridge.Unpin() }
func (linux) Forget(gone func(netip.Addr) bool) error { return conntrack.Forget(gone) }

func (linux) PortOf(veth string) (string, error) {
	link, err := kernel.FindLink(veth)
	if link == nil {
		return veth, err
	}
	return link.Attrs().Name, nil
}

func (k linux) Open(c isolation.Config, wake func()) (Tables, error) {
	tables, err := isolation.New(c)
	if err != nil {
		return nil, err
	}
	watch, err := tables.Watch(k.circle)
	if err != nil {
		tables.Close()
		return nil, err
	}
	return watchedTables{tables, watch.Start(wake)}, nil
}

type watchedTables struct {
	*isolation.Tables
	stopWatch func()
}

func (w watchedTables) Close() {
	w.stopWatch()
	w.Tables.Close()
}
