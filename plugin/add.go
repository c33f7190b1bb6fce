package plugin

import (
	"errors"
	"fmt"
	"io/fs"
	"time"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/plugins/pkg/ns"

	"twill/internal/linux/kernel"
	"twill/internal/node/localapi"
	"twill/internal/node/pods"
)

func add(args *skel.CmdArgs) error {
	c, err := parseConfig(args.StdinData)
	if err != nil {
		return err
	}
	return attach(c, args, func(p *pod) error {
		result, err := p.result(c)
		if err != nil {
			return err
		}
		return types.PrintResult(result, c.CNIVersion)
	})
}

// attach wires a pod and has the runtime answered, or undoes it all.
func attach(c *config, args *skel.CmdArgs, answer func(*pod) error) error {
	r, err := c.request(attachment(args), args.Args)
	if err != nil {
		return types.NewError(types.ErrInvalidNetworkConfig, err.Error(), "")
	}
	netns, err := openPodNamespace(args.Netns)
	if err != nil {
		return err
	}
	defer netns.Close()
	network, err := askNetwork(c.paths(), restartWait)
	if err != nil {
		return types.NewError(types.ErrTryAgainLater, "twill is not ready: "+err.Error(), "")
	}

	p := &pod{netns: netns, network: network, mac: r.mac, Record: pods.Record{
		Attachment: attachment(args),
		Netns:      args.Netns,
		Network:    c.Name,
		Runtime:    r.runtime,
		UID:        r.uid,
		Name:       r.name,
		Labels:     r.labels,
		HostPorts:  r.hostPorts,
	}}
	if err := withBook(c.paths(), func(b *pods.Book) error { return p.create(b, c, r) }); err != nil {
		return err
	}
	if err = p.finish(c); err == nil {
		err = answer(p)
	}
	if err != nil {
		err = errors.Join(err, withBook(c.paths(), func(b *pods.Book) error { return b.Remove(p.Attachment) }))
		if len(p.HostPorts) > 0 {
			nudgeDaemon(c.paths(), p.Attachment)
		}
		return err
	}
	return nil
}

// openPodNamespace refuses the node's own namespace, which CNI's library does only after the fact.
func openPodNamespace(path string) (ns.NetNS, error) {
	netns, err := ns.GetNS(path)
	if err != nil {
		return nil, types.NewError(types.ErrInvalidNetNS, "open the pod's namespace: "+err.Error(), "")
	}
	if same, err := kernel.IsOwnNamespace(path); same || err != nil {
		return nil, errors.Join(types.NewError(types.ErrInvalidNetNS, "CNI_NETNS is the node's own namespace", ""), netns.Close())
	}
	return netns, nil
}

// create does the part of an ADD that needs the lock, all of it or none.
func (p *pod) create(b *pods.Book, c *config, r request) (err error) {
	if err := p.clearEarlierTry(b, c); err != nil {
		return err
	}
	if p.Addrs, err = b.Choose(p.network.Subnets, r.addrs); err != nil {
		return err
	}
	p.Created = time.Now()
	if err = b.Add(p.Record); err == nil {
		err = p.makeVeth()
	}
	if err != nil {
		return errors.Join(err, b.Remove(p.Attachment))
	}
	return nil
}

// clearEarlierTry removes what a killed ADD of the same attachment left, and refuses to repeat one
// that finished.
func (p *pod) clearEarlierTry(b *pods.Book, c *config) error {
	veth, err := kernel.FindLink(p.Veth())
	if err != nil {
		return err
	}
	if veth != nil && veth.Attrs().Alias != "" {
		return fmt.Errorf("container %s already has the interface %s; DEL it first", p.ContainerID, p.IfName)
	}
	if _, err := pods.Load(c.paths(), p.Attachment); veth == nil && errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return b.Remove(p.Attachment)
}

// finish does the rest of an ADD.
func (p *pod) finish(c *config) error {
	if err := p.plugIn(); err != nil {
		return err
	}
	if p.network.Policy {
		if err := awaitPolicy(c.paths(), p.Attachment); err != nil {
			return types.NewError(types.ErrTryAgainLater, "apply network policy: "+err.Error(), "")
		}
	}
	if err := p.wire(); err != nil {
		return err
	}
	if err := saveForFlannel(c, p.ContainerID, p.network); err != nil {
		return err
	}
	if len(p.HostPorts) > 0 {
		err := awaitHostPorts(c.paths(), p.Attachment, answerWait)
		if refusal, refused := errors.AsType[*localapi.Error](err); refused && !refusal.Starting {
			return err
		} else if err != nil {
			return types.NewError(types.ErrTryAgainLater, "set up host ports: "+err.Error(), "")
		}
	}
	return p.markFinished()
}
