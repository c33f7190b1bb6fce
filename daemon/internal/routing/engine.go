package routing

import (
	"bytes"
	"fmt"
	"net/netip"

	"twill/internal/netfilter/foreign"
	"twill/internal/node/state"
	"twill/svc/ipvs"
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

// chooseEngine keeps the path that the node's open connections take, and otherwise prefers IPVS.
func chooseEngine(found foreign.Findings, inherited EngineName, networks []netip.Prefix) (name EngineName, why string) {
	switch had := EngineName(found.Engine); {
	case had == NFTables || had == IPVS:
		return had, "this node already uses it"
	case inherited != "":
		return inherited, "kube-proxy's traffic took the same path"
	case found.Policy != "":
		return NFTables, "traffic through IPVS would miss the forward rules of " + found.Policy
	case ipvs.ReusesPortsBadly():
		return NFTables, "before Linux 5.9, IPVS mishandles clients that reuse a port"
	}
	if chain := foreign.InputDropped(networks); chain != "" {
		return NFTables, chain + " would drop what goes through IPVS"
	}
	if err := ipvs.Probe(); err != nil {
		return NFTables, err.Error()
	}
	return IPVS, "the kernel has it"
}

// succeeding returns the engine whose traffic takes the path that kube-proxy's does, and whether
// kube-proxy serves node ports on 127.0.0.1.
func succeeding(mode foreign.ProxyMode) (engine EngineName, loopback bool) {
	if mode == foreign.ProxyIPVS {
		return IPVS, false
	}
	on, _ := state.LoopbackEverywhere.Get() // Without IPv4 it is off.
	return NFTables, mode == foreign.ProxyIPTables && on == 1
}
