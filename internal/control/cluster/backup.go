package cluster

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"twill/internal/control/store"
	"twill/internal/node/statefile"
	"twill/subnet"
	leases "twill/subnet/etcd"
)

// BackupFormat is the file that `twill backup` writes.
var BackupFormat = statefile.Format[Backup]{Version: 1}

// A Backup is a cluster's state at one moment. It holds keys and values, and not etcd's own files,
// so that it fits any etcd of any release.
type Backup struct {
	Taken time.Time `json:"taken"`
	// Secrets is missing for a cluster on the operator's own etcd.
	Secrets *Secrets `json:"secrets,omitempty"`
	// Values has each key less the store's prefix.
	Values map[string][]byte `json:"values"`
}

// unprefixed names the keys as a backup has them.
const unprefixed store.Keys = ""

// NewBackup returns the state of a cluster that has a network config and nothing else.
func NewBackup(network []byte) Backup {
	return Backup{Taken: time.Now().UTC(), Values: map[string][]byte{unprefixed.Config(): network}}
}

// TakeBackup reads a store. With stale, it reads one server's copy, which needs no quorum.
func TakeBackup(ctx context.Context, s *store.Store, stale bool) (Backup, error) {
	var options []clientv3.OpOption
	if stale {
		options = append(options, clientv3.WithSerializable())
	}
	b := NewBackup(nil)
	kvs, _, err := s.List(ctx, store.Folder(string(s.Keys)+"/"), options...)
	// These hold only for the moment. A pod's address, in particular, may be another's by the time of a restore.
	passing := []string{s.Keys.Live(), s.Keys.Censuses(), s.Keys.Pods()}
	for _, kv := range kvs {
		key := string(kv.Key)
		if !slices.ContainsFunc(passing, func(folder string) bool { return strings.HasPrefix(key, folder) }) {
			b.Values[strings.TrimPrefix(key, string(s.Keys))] = kv.Value
		}
	}
	return b, err
}

// Network returns the backup's network config. It fails for a file that is no usable backup.
func (b Backup) Network() (subnet.Config, error) {
	if len(b.Values[unprefixed.Config()]) == 0 {
		return subnet.Config{}, errors.New("it holds no network config")
	}
	if s := b.Secrets; s != nil && (s.Authority.Key == nil || s.CertificateLife <= 0) {
		return subnet.Config{}, errors.New("its certificate authority is incomplete")
	}
	return subnet.ParseConfig(b.Values[unprefixed.Config()])
}

// Digest tells one backup from another.
func (b Backup) Digest() string {
	hash := sha256.New()
	_ = json.NewEncoder(hash).Encode(Backup{Taken: b.Taken, Values: b.Values}) // Maps are written in order.
	return hex.EncodeToString(hash.Sum(nil))
}

// Servers returns the addresses of the backup's servers.
func (b Backup) Servers() (addrs []netip.Addr) {
	for _, m := range b.Members() {
		if m.Role == Server && m.Removed.IsZero() {
			addrs = append(addrs, m.Address)
		}
	}
	return addrs
}

// Counts returns how many nodes and services the backup holds.
func (b Backup) Counts() (nodes, services int) {
	for key := range b.Values {
		if strings.HasPrefix(key, unprefixed.Nodes()) {
			nodes++
		} else if strings.HasPrefix(key, unprefixed.Services()) {
			services++
		}
	}
	return nodes, services
}

// Members returns the backup's members, with those who were removed.
func (b Backup) Members() (members []Member) {
	for key, value := range b.Values {
		if !strings.HasPrefix(key, unprefixed.Members()) {
			continue
		}
		if m, err := memberFormat.Decode(value); err == nil {
			members = append(members, m)
		}
	}
	return members
}

// MakeSoleServer changes the backup so that a member is its only server. The others become workers.
func (b Backup) MakeSoleServer(self Member) (err error) {
	members := append(b.Members(), self)
	for i, m := range members {
		if i < len(members)-1 && m.Role == Server {
			m.Role, m.Address = Worker, netip.Addr{}
		}
		if b.Values[unprefixed.Members()+string(m.ID)], err = memberFormat.Encode(m); err != nil {
			return err
		}
	}
	b.Values[unprefixed.Servers()], err = serversFormat.Encode(serverList{[]netip.Addr{self.Address}})
	return err
}

// Restore replaces all that a store holds. The network config goes first and comes last, so that
// nodes change nothing in between, and a restore that is interrupted can be run again.
func (b Backup) Restore(ctx context.Context, s *store.Store) error {
	client, err := s.Client()
	if err != nil {
		return err
	}
	expiring, err := client.Grant(ctx, int64(leases.LeaseTTL.Seconds()))
	if err != nil {
		return s.Explain(err)
	}
	prefix := string(s.Keys)
	if _, err := s.Txn(ctx, nil, clientv3.OpDelete(prefix+"/", clientv3.WithPrefix())); err != nil {
		return err
	}
	var ops []clientv3.Op
	for _, key := range slices.Sorted(maps.Keys(b.Values)) {
		switch value := string(b.Values[key]); {
		case !strings.HasPrefix(key, "/") || key == unprefixed.Config():
		case strings.HasPrefix(key, unprefixed.Leases()):
			ops = append(ops, clientv3.OpPut(prefix+key, value, clientv3.WithLease(expiring.ID)))
		default:
			ops = append(ops, clientv3.OpPut(prefix+key, value))
		}
	}
	if err := s.Write(ctx, append(ops, clientv3.OpPut(s.Keys.Config(), string(b.Values[unprefixed.Config()])))...); err != nil {
		return fmt.Errorf("restore the backup: %w", err)
	}
	return nil
}
