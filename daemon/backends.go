package daemon

import (
	"errors"
	"slices"

	"twill/internal/linux/kernel"
	"twill/internal/node/layout"
	"twill/subnet"
)

// removeTunnels deletes the devices that the node had and a network no longer needs.
func removeTunnels(had []string, network subnet.Config) error {
	var errs []error
	for _, name := range had {
		if !slices.Contains(layout.Tunnels(network), name) {
			errs = append(errs, kernel.DeleteLink(name))
		}
	}
	return errors.Join(errs...)
}
