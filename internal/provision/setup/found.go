package setup

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"time"

	"twill/internal/control/cluster"
	"twill/internal/control/pki"
	"twill/internal/control/server"
	"twill/internal/control/store"
	"twill/internal/node/identity"
	"twill/subnet"
)

// A Machine is the one that is being set up.
type Machine struct {
	StateDir string
	Name     string
	// Address is where a server is reached. Behind NAT it listens at Private instead.
	Address, Private netip.Addr
}

func (m Machine) listenAddr() netip.Addr { return cmp.Or(m.Private, m.Address) }

func (m Machine) nat() store.NAT {
	if !m.Private.IsValid() {
		return store.NAT{}
	}
	return store.NAT{Public: m.Address, Private: m.Private}
}

// Found makes the machine the only server of a cluster that starts with some content: a network
// config, or a backup. It makes the authority that the content lacks. No server may be running.
func (m Machine) Found(content cluster.Backup, certificateLife time.Duration, restored *cluster.Restoration) (err error) {
	if err := errors.Join(cluster.CheckName(m.Name), checkPorts(m.listenAddr())); err != nil {
		return err
	}
	seat := cluster.Seat{ID: strings.ToLower(rand.Text()), Address: m.Address, Private: m.Private, Restored: restored}
	if content.Secrets != nil {
		seat.Secrets, content.Secrets = *content.Secrets, nil
	} else if seat.Authority, err = pki.NewAuthority("twill"); err != nil {
		return err
	} else {
		seat.CertificateLife = certificateLife
	}
	// With a new one, a server of the cluster that the backup came from cannot disturb this one.
	if seat.PeerAuthority, err = pki.NewAuthority("twill peers"); err != nil {
		return err
	}
	self, err := m.asServer(content.Members())
	if err != nil {
		return err
	}
	if err := content.MakeSoleServer(self); err != nil {
		return err
	}
	// The seat says that the backup has been restored only once nothing is left to do.
	unfinished := seat
	unfinished.Restored = nil
	disk := server.In(m.StateDir)
	if err := disk.Take(unfinished, &content); err != nil {
		return err
	}
	if err := m.certify(seat, self); err != nil {
		return err
	}
	return disk.Take(seat, nil)
}

// asServer returns the machine's entry in a roster. A machine without an identity takes that of the
// server that had its name, and so that server's subnet.
func (m Machine) asServer(members []cluster.Member) (cluster.Member, error) {
	self := cluster.Member{Name: m.Name, Role: cluster.Server, Address: m.Address, Joined: time.Now().UTC()}
	id, err := identity.Load(m.StateDir)
	if err != nil {
		return self, err
	}
	var predecessor subnet.NodeID
	for _, other := range members {
		switch {
		case other.ID == id:
			self.Name = other.Name
		case other.Name != m.Name || !other.Removed.IsZero():
		case id != "" || other.Role != cluster.Server:
			return self, fmt.Errorf("the backup has another node named %q; choose another --node-name", m.Name)
		default:
			predecessor = other.ID
		}
	}
	if err := os.MkdirAll(m.StateDir, 0o700); err != nil {
		return self, err
	}
	if self.ID, err = identity.Ensure(m.StateDir, predecessor); err != nil {
		return self, err
	}
	key, err := cluster.EnsureKey(m.StateDir)
	if err == nil {
		self.Key = pki.PinOf(key.Public())
	}
	return self, err
}

// certify gives a server its credential, from its own copy of the authority.
func (m Machine) certify(seat cluster.Seat, self cluster.Member) error {
	key, err := cluster.EnsureKey(m.StateDir)
	if err != nil {
		return err
	}
	if err := cluster.SaveNAT(m.StateDir, m.nat()); err != nil {
		return err
	}
	cert, err := seat.Authority.Issue(self.Subject(), key.Public(), seat.CertificateLife)
	if err == nil {
		_, err = cluster.SaveCredential(m.StateDir, cert, seat.Authority.Cert, []netip.Addr{seat.Address})
	}
	return err
}

// Founded reports whether the machine has been made a server. It refuses one that has joined as
// anything else.
func (m Machine) Founded() (bool, error) {
	credential, err := cluster.LoadCredential(m.StateDir)
	if errors.Is(err, cluster.ErrNotJoined) {
		// A seat without a credential has never been used, and is replaced.
		return false, nil
	} else if err != nil {
		return false, err
	}
	if _, err = server.In(m.StateDir).Seat(); errors.Is(err, server.ErrNoSeat) {
		return false, fmt.Errorf("this machine has already joined a cluster as %s %q; run `twill reset` first", credential.Member().Role, credential.Member().Name)
	}
	return true, err
}
