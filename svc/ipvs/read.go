package ipvs

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"twill/svc"
)

// Takes reports whether IPVS, and not nftables, translates a kind of client's connections on a route.
func Takes(r *svc.Route, inside bool) bool {
	return serves(r) && (!inside || len(exceptions(r).Inside) == 0)
}

// Read returns the scheduler of the kernel's virtual server at a frontend, and the destinations that
// take new connections.
func Read(f svc.Frontend) (scheduler string, targets []svc.Target, err error) {
	handle, err := open()
	if err != nil {
		return "", nil, err
	}
	defer handle.Close()
	service, err := handle.GetService(toService(f, settings{}))
	if errors.Is(err, unix.ESRCH) {
		return "", nil, errors.New("it has no virtual server there")
	} else if err != nil {
		return "", nil, fmt.Errorf("read the IPVS service: %w", err)
	}
	destinations, err := handle.GetDestinations(service)
	for _, d := range destinations {
		if target := targetOf(d); target.Weight > 0 {
			targets = append(targets, target)
		}
	}
	slices.SortFunc(targets, func(a, b svc.Target) int { return a.Addr.Compare(b.Addr) })
	return service.SchedName, targets, err
}
