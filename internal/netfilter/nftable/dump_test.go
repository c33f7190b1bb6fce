package nftable

import (
	"errors"
	"fmt"
	"testing"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"

	"twill/internal/linux/netns"
)

// A meddlingSocket has another program write after each part of a listing.
type meddlingSocket struct {
	socket
	meddle func()
}

func (s meddlingSocket) Receive() ([]netlink.Message, error) {
	defer s.meddle()
	return s.socket.Receive()
}

// The kernel finds its place in a long listing by counting, so it skips a chain for each that goes ahead of there.
func TestAnInterruptedListingIsAskedForAgain(t *testing.T) {
	ns, err := netns.New()
	if err != nil {
		t.Skip("this test needs a network namespace:", err)
	}
	defer ns.Close()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	writer, err := nftables.New(nftables.WithNetNSFd(ns.Fd()), nftables.WithSockOptions(wrapSocket, takeLargeTransactions))
	must(err)
	const count = 600
	busy, still := writer.AddTable(inet("busy")), writer.AddTable(inet("still"))
	var doomed []*nftables.Chain
	for i := range count {
		doomed = append(doomed, writer.AddChain(&nftables.Chain{Table: busy, Name: fmt.Sprint("chain", i)}))
		writer.AddChain(&nftables.Chain{Table: still, Name: fmt.Sprint("chain", i)})
	}
	must(writer.Flush())
	list := func(writes int) ([]*nftables.Chain, error) {
		meddle := func() {
			if writes > 0 && len(doomed) > 0 {
				writer.DelChain(doomed[0])
				must(writer.Flush())
				writes, doomed = writes-1, doomed[1:]
			}
		}
		meddling := func(conn *netlink.Conn) error {
			return replaceSocket(conn, func(own socket) socket { return meddlingSocket{own, meddle} })
		}
		reader, err := nftables.New(nftables.WithNetNSFd(ns.Fd()), nftables.WithSockOptions(meddling, wrapSocket))
		must(err)
		return reader.ListChains()
	}

	chains, err := list(3)
	must(err)
	if want := 2*count - 3; len(chains) != want || chains[0].Name != doomed[0].Name {
		t.Errorf("the listing has %d chains from %s on, want %d from %s on", len(chains), chains[0].Name, want, doomed[0].Name)
	}
	if _, err := list(count); !errors.Is(err, errDumpInterrupted) {
		t.Errorf("beside a program that never stops: %v, want %v", err, errDumpInterrupted)
	}
}
