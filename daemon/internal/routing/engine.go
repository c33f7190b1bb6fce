package routing

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"

	"twill/internal/netfilter/firewall"
	"twill/internal/netfilter/foreign"
	"twill/internal/node/layout"
	"twill/internal/node/statefile"
	"twill/svc/ipvs"
	"twill/svc/nft"
	"twill/svc/userspace"
)

// EngineName is a value of --services.
type EngineName string

// The engines, and the two ways to name none.
const (
	Auto      EngineName = "auto"
	IPVS      EngineName = "ipvs"
	NFTables  EngineName = "nftables"
	Userspace EngineName = "userspace"
	Off       EngineName = "off"
)

// MarshalText returns the name.
func (n EngineName) MarshalText() ([]byte, error) { return []byte(n), nil }

// UnmarshalText reads a name.
func (n *EngineName) UnmarshalText(text []byte) error {
	switch name := EngineName(bytes.ToLower(text)); name {
	case Auto, IPVS, NFTables, Userspace, Off:
		*n = name
		return nil
	}
	return fmt.Errorf("use one of %s, %s, %s, %s, %s", Auto, IPVS, NFTables, Userspace, Off)
}

func (r *Router) startEngine() (err error) {
	c, why := r.config, cmp.Or(r.config.Why, "it was asked for")
	if r.engineName = c.Engine; c.Engine == Auto {
		r.engineName, why = chooseEngine(c)
	}
	switch r.engineName {
	case IPVS:
		r.engine, err = ipvs.New(r.firewall, ipvs.Config{
			StateDir: c.Paths.StateDir, Subnets: c.Firewall.Subnets, Marks: c.Firewall.Marks, DrainTimeout: c.DrainTimeout,
		})
	case Userspace:
		r.engine = userspace.New(r.firewall, userspace.Config{
			Subnets: c.Firewall.Subnets, DrainTimeout: c.DrainTimeout, Inside: r.IsLocal,
		})
	case NFTables:
		r.engine = nft.New(r.firewall)
	default:
		// Host ports are the firewall's own, and all else that it does is still needed.
		r.engine, r.loaded = nft.Bare(r.firewall), true
	}
	if r.engineReason = why; err == nil {
		c.Log.Info("service engine chosen", "engine", r.engineName, "because", why)
	}
	return err
}

// chooseEngine keeps the path that the node's open connections take, and otherwise prefers IPVS.
func chooseEngine(c Config) (name EngineName, why string) {
	switch had := EngineName(c.Found.Engine); {
	case had == NFTables || had == IPVS:
		return had, "this node already uses it"
	case c.Inherited != "":
		return c.Inherited, "kube-proxy's traffic took the same path"
	case c.Found.Policy != "":
		return NFTables, "traffic through IPVS would miss the forward rules of " + c.Found.Policy
	case ipvs.ReusesPortsBadly():
		return NFTables, "before Linux 5.9, IPVS mishandles clients that reuse a port"
	}
	if chain := foreign.InputDropped(c.Firewall.Networks); chain != "" {
		return NFTables, chain + " would drop what goes through IPVS"
	}
	if err := ipvs.Probe(); err != nil {
		return NFTables, err.Error()
	}
	return IPVS, "the kernel has it"
}

// removeOtherEngines runs once the engine in use is ready. Other engines' tables are gone by then.
func (r *Router) removeOtherEngines() error {
	if r.settled || r.engineName == IPVS {
		return nil
	}
	return ipvs.Remove(r.config.Paths.StateDir)
}

// Remove deletes all that any router has made on the node.
func Remove(p layout.Paths) error {
	return errors.Join(closeLoopback(p), firewall.Remove(), ipvs.Remove(p.StateDir), statefile.Remove(savedPath(p)))
}
