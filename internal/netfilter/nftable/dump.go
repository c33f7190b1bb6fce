package nftable

import (
	"errors"
	"iter"
	"slices"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// The kernel sends a long listing in parts, and finds its place again by counting. If any program commits a
// transaction in between, the listing may miss or repeat something. The kernel flags that, and the library does not
// look at the flag.

const (
	dumpAttempts = 10
	// elementAttempts is lower, since a large set takes long to list.
	elementAttempts = 3
	// dumpPause, times the count of attempts so far, lets the other program finish.
	dumpPause = 2 * time.Millisecond
)

var errDumpInterrupted = errors.New("another program keeps changing nftables while they are read")

// A dumpSocket asks again for a listing that was interrupted. It has one request open at a time.
type dumpSocket struct {
	socket
	// request is the one for a listing that is yet to be read, or nil.
	request *netlink.Message
}

func (s *dumpSocket) Send(m netlink.Message) error {
	s.note(m)
	return s.socket.Send(m)
}

func (s *dumpSocket) SendMessages(messages []netlink.Message) error {
	s.request = nil
	if len(messages) == 1 {
		s.note(messages[0])
	}
	return s.socket.SendMessages(messages)
}

func (s *dumpSocket) note(m netlink.Message) {
	s.request = nil
	if m.Header.Flags&netlink.Dump == netlink.Dump {
		s.request = &m
	}
}

func (s *dumpSocket) ReceiveIter() iter.Seq2[netlink.Message, error] {
	if s.request == nil {
		return s.socket.ReceiveIter()
	}
	request := *s.request
	s.request = nil
	return func(yield func(netlink.Message, error) bool) {
		messages, err := s.wholeListing(request)
		if err != nil {
			yield(netlink.Message{}, err)
			return
		}
		for _, m := range messages {
			if !yield(m, nil) {
				return
			}
		}
	}
}

func (s *dumpSocket) wholeListing(request netlink.Message) ([]netlink.Message, error) {
	interrupted := func(m netlink.Message) bool { return m.Header.Flags&netlink.DumpInterrupted != 0 }
	ofElements := request.Header.Type&0xff == unix.NFT_MSG_GETSETELEM
	for attempt := 1; ; attempt++ {
		messages, err := s.listing()
		switch {
		case err != nil || !slices.ContainsFunc(messages, interrupted):
			return messages, err
		case ofElements && attempt == elementAttempts:
			// Only a change to that very set harms this listing, and the Watch tells of those. To fail would let a
			// busy program, such as fail2ban, hold up a node with many services for good.
			return messages, nil
		case attempt == dumpAttempts:
			return nil, errDumpInterrupted
		}
		time.Sleep(time.Duration(attempt) * dumpPause)
		if err := s.socket.Send(request); err != nil {
			return nil, err
		}
	}
}

// listing reads all parts of one, with the message that ends it.
func (s *dumpSocket) listing() (all []netlink.Message, _ error) {
	for {
		part, err := s.Receive()
		if err != nil {
			return nil, err
		}
		all = append(all, part...)
		if slices.ContainsFunc(part, endsListing) {
			return all, nil
		}
	}
}

func endsListing(m netlink.Message) bool {
	return m.Header.Type == netlink.Done || m.Header.Type == netlink.Error
}
