package firewall

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// watchBuffer holds the announcements of a change to a few thousand endpoints.
const watchBuffer = 8 << 20

// News is what other programs have done to nftables.
type News struct {
	// Tampered holds the tables of ours that they have changed.
	Tampered []string
	// Others says that they have changed any other table, and Lost that there may be more than is known.
	Others, Lost bool
}

// A Watch hears the kernel announce each change to nftables, and tells the firewall's own from the rest.
type Watch struct {
	conn *netlink.Conn

	mu sync.Mutex
	// ports holds the firewall's sockets: the present one, and the last, whose news may be unread.
	ports  [2]uint32
	joined bool
	// tampered says of each table whether a rule was written, which may look like one of ours.
	tampered     map[string]bool
	others, lost bool
}

// Watch returns one that starts to listen with the next Sync. The caller must call Run.
func (f *Firewall) Watch() (*Watch, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, explain("watch nftables", err)
	}
	_ = conn.SetReadBuffer(watchBuffer) // With less, news is lost sooner, which costs a comparison.
	f.watch = &Watch{conn: conn, tampered: map[string]bool{}}
	return f.watch, nil
}

// Run calls wake after each transaction of another program, until the context ends.
func (w *Watch) Run(ctx context.Context, wake func()) {
	defer context.AfterFunc(ctx, func() { _ = w.conn.Close() })()
	for {
		messages, err := w.conn.Receive()
		if ctx.Err() != nil {
			return
		}
		if w.note(messages, err != nil) {
			wake()
		}
	}
}

func (w *Watch) note(messages []netlink.Message, lost bool) (ended bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.lost, ended = w.lost || lost, lost
	for _, m := range messages {
		const header, tableAttribute = 4, 1 // The attribute is the first of every kind of object.
		kind := m.Header.Type & 0xff
		if slices.Contains(w.ports[:], m.Header.PID) || len(m.Data) < header {
			continue
		} else if kind == unix.NFT_MSG_NEWGEN {
			ended = true
			continue
		}
		attributes, err := netlink.NewAttributeDecoder(m.Data[header:])
		for err == nil && attributes.Next() {
			if attributes.Type() != tableAttribute {
				continue
			}
			if table := attributes.String(); m.Data[0] == unix.NFPROTO_INET && isOurs(table) {
				w.tampered[table] = w.tampered[table] || kind == unix.NFT_MSG_NEWRULE
			} else {
				w.others = true
			}
		}
	}
	return ended
}

// TakeNews returns what has been heard since the last call. The next Sync puts the tampered tables right.
func (f *Firewall) TakeNews() News {
	w := f.watch
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, t := range f.tables {
		t.suspect = t.suspect || w.tampered[t.Name]
	}
	news := News{slices.Sorted(maps.Keys(w.tampered)), w.others, w.lost}
	clear(w.tampered)
	w.others, w.lost = false, false
	return news
}

// around listens for what others do from the start of a Sync on. While anyone listens, the kernel writes a
// message for each element, so a first Sync into an empty kernel is watched by counting transactions instead.
func (w *Watch) around(conn *nftables.Conn, empty bool, sync func() error) error {
	if w == nil {
		return sync()
	}
	port, err := conn.GetPortID()
	before, failure := conn.GetGen()
	if err = errors.Join(err, failure); err != nil {
		return explain("watch nftables", err)
	}
	w.mu.Lock()
	w.ports = [2]uint32{port, w.ports[0]}
	w.mu.Unlock()
	late := empty && !w.joined
	if late {
		err = sync()
	}
	if !w.joined {
		if err := w.conn.JoinGroup(unix.NFNLGRP_NFTABLES); err != nil {
			return explain("watch nftables", err)
		}
		w.joined = true
	}
	if !late {
		return sync()
	}
	if after, failure := conn.GetGen(); failure != nil || after.ID != before.ID+1 {
		w.note(nil, true)
	}
	return err
}
