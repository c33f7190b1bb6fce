// Package repair names what twill puts right when someone else has changed it.
package repair

import "errors"

// A Kind is a kind of thing that twill owns on a node.
type Kind string

// The kinds.
const (
	Device    Kind = "device"
	Address   Kind = "address"
	Route     Kind = "route"
	Neighbour Kind = "neighbour"
	Port      Kind = "port"
	Sysctl    Kind = "sysctl"
	Rules     Kind = "nftables"
	IPVS      Kind = "ipvs"
	File      Kind = "file"
)

// Kinds returns them all.
func Kinds() []Kind {
	return []Kind{Device, Address, Route, Neighbour, Port, Sysctl, Rules, IPVS, File}
}

// ErrHeld reports that a comparison could not go on without a repair that must wait.
var ErrHeld = errors.New("its repair is being held back")

// A Witness is asked before a comparison writes a thing that differs. It refuses while an operator has paused
// repairs, or while another program fights over that very thing. The comparison then leaves the thing as it is,
// and goes on with the others. A nil Witness allows everything.
type Witness func(kind Kind, name string) (allowed bool)

// Allows asks the witness.
func (w Witness) Allows(kind Kind, name string) bool { return w == nil || w(kind, name) }
