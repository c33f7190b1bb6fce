package server

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/client/pkg/v3/types"
	clientv3 "go.etcd.io/etcd/client/v3"
	etcderrors "go.etcd.io/etcd/server/v3/etcdserver/errors"
)

const (
	upkeepInterval = 500 * time.Millisecond
	upkeepTimeout  = time.Minute
	tidyInterval   = time.Hour
	// leastWaste is the free space in the database from which giving it back is worth a pause.
	leastWaste = 64 << 20
)

// keepUp does the server's chores, and returns when etcd stops.
func (s *server) keepUp(ctx context.Context) error {
	ticker := time.NewTicker(upkeepInterval)
	defer ticker.Stop()
	var (
		tidied  time.Time
		problem string
	)
	for {
		select {
		case <-ctx.Done():
			return nil
		case err := <-s.etcd.Err():
			return err
		case <-s.etcd.Server.StopNotify():
			// A member stops by itself only when the others have put it out.
			return ErrRemoved
		case <-ticker.C:
		}
		if err := s.Disk.Fenced(s.seat); err != nil {
			return err
		}
		round, cancel := context.WithTimeout(ctx, upkeepTimeout)
		err := errors.Join(s.renewCertificates(), s.reclaimSpace(round))
		if s.etcd.Server.Leader() == s.etcd.Server.MemberID() {
			if err = errors.Join(err, s.lead(round)); time.Since(tidied) > tidyInterval {
				tidied, err = time.Now(), errors.Join(err, s.roster.ForgetOldTokens(round))
			}
		}
		if cancel(); err == nil {
			problem = ""
		} else if err.Error() != problem && ctx.Err() == nil {
			problem = err.Error()
			s.Log.Warn("the store's upkeep failed", "error", problem)
		}
	}
}

// lead gives a vote to each server that has caught up, and tells the nodes who votes.
func (s *server) lead(ctx context.Context) error {
	for _, m := range s.etcd.Server.Cluster().Members() {
		if !m.IsLearner || m.Name == "" {
			continue
		}
		if _, err := s.etcd.Server.PromoteMember(ctx, uint64(m.ID)); err == nil {
			s.Log.Info("a new server has caught up", "address", addressOf(m))
		} else if !errors.Is(err, etcderrors.ErrLearnerNotReady) {
			return err
		}
	}
	return errors.Join(s.roster.SetServers(ctx, s.voters()), s.disarmLeftAlarms(ctx))
}

// disarmLeftAlarms ends those of servers that have been removed. Any one alarm keeps the whole store from being written.
func (s *server) disarmLeftAlarms(ctx context.Context) (err error) {
	client, _ := s.roster.Client() // One within the process is always there.
	for _, a := range s.etcd.Server.Alarms() {
		if s.etcd.Server.Cluster().Member(types.ID(a.MemberID)) == nil {
			_, failure := client.AlarmDisarm(ctx, &clientv3.AlarmMember{MemberID: a.MemberID, Alarm: a.Alarm})
			err = errors.Join(err, failure)
		}
	}
	return err
}

func (s *server) voters() (addrs []netip.Addr) {
	for _, m := range s.etcd.Server.Cluster().Members() {
		if !m.IsLearner {
			addrs = append(addrs, addressOf(m))
		}
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return addrs
}

// reclaimSpace defragments a database that is mostly waste, and brings back one that has filled up.
func (s *server) reclaimSpace(ctx context.Context) error {
	etcd := s.etcd.Server
	full := slices.ContainsFunc(etcd.Alarms(), func(a *pb.AlarmMember) bool {
		return a.Alarm == pb.AlarmType_NOSPACE && a.MemberID == uint64(etcd.MemberID())
	})
	client, _ := s.roster.Client() // One within the process is always there.
	if full {
		// It fails only if nothing was written since the last time.
		_, _ = client.Compact(ctx, etcd.KV().Rev(), clientv3.WithCompactPhysical())
		// Pages count as free from the second commit after they were let go.
		etcd.Backend().ForceCommit()
		etcd.Backend().ForceCommit()
	}
	size, used := etcd.Backend().Size(), etcd.Backend().SizeInUse()
	switch waste := size - used; {
	case full && waste < size/10:
		return errors.New("the store is full of current values; delete services that are not needed")
	case !full && (waste < leastWaste || waste < used):
		return nil
	}
	if err := etcd.Defragment(); err != nil {
		return err
	}
	s.Log.Info("store defragmented", "bytesBefore", size, "bytes", etcd.Backend().Size())
	if !full {
		return nil
	}
	_, err := client.AlarmDisarm(ctx, &clientv3.AlarmMember{MemberID: uint64(etcd.MemberID()), Alarm: pb.AlarmType_NOSPACE})
	return err
}
