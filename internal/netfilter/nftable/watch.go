package nftable

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const (
	// watchBuffer holds the announcements of a change to a few thousand elements.
	watchBuffer = 8 << 20
	// largeBatch is the count of elements from which the watch does not listen to a transaction of the writer's.
	largeBatch = 1000
)

// News is what other programs have done to nftables.
type News struct {
	// Tampered holds the owned tables that they have changed, and that the next Sync puts right.
	Tampered []string
	// Pending holds those whose repair was refused, so that a later TakeNews will ask again.
	Pending []string
	// Others says that they have changed any other table, and Lost that there may be more than is known.
	Others, Lost bool
}

// A Watch hears the kernel announce each change to nftables, and tells the writer's own from the rest.
type Watch struct {
	conn *netlink.Conn
	owns func(table string) bool

	mu sync.Mutex
	// ports holds the writer's sockets: the present one, and the last, whose news may be unread.
	ports [2]uint32
	// tampered says of each table whether a rule was written.
	tampered     map[string]bool
	others, lost bool
	wake         func()
}

// Watch returns one that starts to listen with the next Sync. The caller must call Run.
func (w *Writer[T]) Watch() (*Watch, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, Explain("watch nftables", err)
	}
	_ = conn.SetReadBuffer(watchBuffer) // With less, news is lost sooner, which costs a comparison.
	w.watch = &Watch{conn: conn, owns: w.owns, tampered: map[string]bool{}}
	return w.watch, nil
}

// Run calls wake after each transaction of another program, until the context ends. wake must not block, since
// Sync and Update may call it too.
func (w *Watch) Run(ctx context.Context, wake func()) {
	defer context.AfterFunc(ctx, func() { _ = w.conn.Close() })()
	w.mu.Lock()
	w.wake = wake
	w.mu.Unlock()
	for {
		messages, err := w.conn.Receive()
		if ctx.Err() != nil {
			return
		}
		if err != nil {
			w.noteLoss()
		} else if w.note(messages) {
			wake()
		}
	}
}

func (w *Watch) noteLoss() {
	w.mu.Lock()
	w.lost = true
	wake := w.wake
	w.mu.Unlock()
	if wake != nil {
		wake()
	}
}

// note reports whether the messages end a transaction of another program.
func (w *Watch) note(messages []netlink.Message) (ended bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, m := range messages {
		const header, tableAttribute = 4, 1 // The attribute is the first of every kind of object.
		if slices.Contains(w.ports[:], m.Header.PID) || len(m.Data) < header {
			continue
		}
		kind := m.Header.Type & 0xff
		if kind == unix.NFT_MSG_NEWGEN {
			ended = true
			continue
		}
		attributes, err := netlink.NewAttributeDecoder(m.Data[header:])
		for err == nil && attributes.Next() {
			if attributes.Type() != tableAttribute {
				continue
			}
			if table := attributes.String(); m.Data[0] == unix.NFPROTO_INET && w.owns(table) {
				w.tampered[table] = w.tampered[table] || kind == unix.NFT_MSG_NEWRULE
			} else {
				w.others = true
			}
		}
	}
	return ended
}

// TakeNews returns what has been heard since the last call. It asks mayRepair about each table that has been
// changed. One that is refused is asked about again at the next call.
func (w *Writer[T]) TakeNews(mayRepair func(table string) bool) News {
	watch := w.watch
	watch.mu.Lock()
	for table, ruleWritten := range watch.tampered {
		w.held[table] = true
		w.suspect[table] = w.suspect[table] || ruleWritten
	}
	news := News{Others: watch.others, Lost: watch.lost}
	clear(watch.tampered)
	watch.others, watch.lost = false, false
	watch.mu.Unlock()

	for _, table := range slices.Sorted(maps.Keys(w.held)) {
		if mayRepair(table) {
			delete(w.held, table)
			news.Tampered = append(news.Tampered, table)
		}
	}
	news.Pending = slices.Sorted(maps.Keys(w.held))
	return news
}

// start listens to all but the writer's new socket. A nil Watch does nothing.
func (w *Watch) start(conn *nftables.Conn) error {
	if w == nil {
		return nil
	}
	port, err := conn.GetPortID()
	if err != nil {
		return err
	}
	w.mu.Lock()
	w.ports = [2]uint32{port, w.ports[0]}
	w.mu.Unlock()
	return w.conn.JoinGroup(unix.NFNLGRP_NFTABLES)
}

// flush commits a batch. While anyone listens, the kernel writes a message for each element, which is slow and
// overruns the socket. So the watch leaves for the time of a large batch, and counts transactions instead.
func (w *Watch) flush(b *batch) error {
	large := b.elements >= largeBatch
	b.elements = 0
	if w == nil || !large {
		return b.Flush()
	}
	before, err := b.GetGen()
	if err != nil {
		return err
	}
	if err := w.conn.LeaveGroup(unix.NFNLGRP_NFTABLES); err != nil {
		return err
	}
	failure := b.Flush()
	expected := before.ID
	if failure == nil {
		expected++
	}
	if err := w.conn.JoinGroup(unix.NFNLGRP_NFTABLES); err != nil {
		return err // The Sync that follows joins again.
	}
	if after, err := b.GetGen(); err != nil || after.ID != expected {
		w.noteLoss()
	}
	return failure
}
