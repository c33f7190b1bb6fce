package kernel

import (
	"fmt"
	"maps"
	"strings"

	"github.com/safchain/ethtool"
)

// ChecksumOffload reports whether a link leaves the checksums of what it sends to the card.
func ChecksumOffload(name string) (on bool, _ error) {
	err := withChecksumFeatures(name, func(_ *ethtool.Ethtool, features map[string]bool) error {
		for _, active := range features {
			on = on || active
		}
		return nil
	})
	return on, err
}

// SetChecksumOffload does what `ethtool -K NAME tx on` or `off` does.
func SetChecksumOffload(name string, on bool) error {
	return withChecksumFeatures(name, func(tool *ethtool.Ethtool, features map[string]bool) error {
		for feature := range features {
			features[feature] = on
		}
		return tool.Change(name, features)
	})
}

// withChecksumFeatures calls use with those features of a link that ethtool calls tx.
func withChecksumFeatures(name string, use func(*ethtool.Ethtool, map[string]bool) error) error {
	tool, err := ethtool.NewEthtool()
	if err != nil {
		return fmt.Errorf("the checksum offload of %s: %w", name, err)
	}
	defer tool.Close()
	features, err := tool.Features(name)
	if err == nil {
		maps.DeleteFunc(features, func(f string, _ bool) bool { return !strings.HasPrefix(f, "tx-checksum-") })
		err = use(tool, features)
	}
	if err != nil {
		return fmt.Errorf("the checksum offload of %s: %w", name, err)
	}
	return nil
}
