// Package repair names what twill puts right when someone else has changed it.
package repair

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

// A Witness hears of each thing that a comparison with the kernel has had to write. It may be nil.
type Witness func(kind Kind, name string)

// Saw tells the witness of a thing, if that was written.
func (w Witness) Saw(written bool, kind Kind, name string) {
	if written && w != nil {
		w(kind, name)
	}
}
