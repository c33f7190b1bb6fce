package plugin

import (
	"net/netip"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/plugins/pkg/ns"

	"twill/internal/linux/kernel"
)

// raiseLoopback is the ADD of the loopback plugin, which containerd calls for every pod and a
// machine without the reference plugins lacks.
func raiseLoopback(args *skel.CmdArgs) error {
	c, err := parseConfig(args.StdinData)
	if err != nil {
		return err
	}
	if err := ns.WithNetNSPath(args.Netns, func(ns.NetNS) error { return kernel.RaiseLoopback() }); err != nil {
		return err
	}
	if c.PrevResult != nil {
		return types.PrintResult(c.PrevResult, c.CNIVersion)
	}
	return types.PrintResult(&current.Result{
		CNIVersion: current.ImplementedSpecVersion,
		Interfaces: []*current.Interface{{Name: "lo", Mac: "00:00:00:00:00:00", Sandbox: args.Netns}},
		IPs:        []*current.IPConfig{{Interface: new(0), Address: *kernel.IPNet(netip.MustParsePrefix("127.0.0.1/8"))}},
	}, c.CNIVersion)
}
