// Package nftable keeps nftables tables in step with a collection of items of any type.
//
// A table's own rules are few and fixed. Each item is some elements of its sets, and may bring chains, so a change to
// one item costs the same however many there are. Every change takes effect in one transaction across all tables.
package nftable

import (
	"errors"
	"fmt"
	"strings"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Connect opens nftables. The caller must call CloseLasting.
func Connect() (*nftables.Conn, error) {
	conn, err := nftables.New(nftables.AsLasting(), nftables.WithSockOptions(wrapSocket, takeLargeTransactions))
	if err != nil {
		return nil, Explain("open nftables", err)
	}
	if _, err := conn.GetGen(); err != nil {
		return nil, Explain("open nftables", errors.Join(err, conn.CloseLasting()))
	}
	return conn, nil
}

// takeLargeTransactions does what the library does only for a socket without options. The sizes are limits,
// and take no memory.
func takeLargeTransactions(conn *netlink.Conn) error {
	const limit = 1 << 29
	return errors.Join(conn.SetWriteBuffer(limit), conn.SetReadBuffer(limit))
}

// Explain adds the action that failed to an error of nftables, and the remedy if one is known.
func Explain(action string, err error) error {
	switch {
	case errors.Is(err, unix.EPERM):
		return fmt.Errorf("%s: %w; run as root, or with CAP_NET_ADMIN", action, unix.EPERM)
	case errors.Is(err, unix.EPROTONOSUPPORT), errors.Is(err, unix.EOPNOTSUPP), errors.Is(err, unix.ENOENT):
		// A failed transaction repeats its error for every later message.
		first, _, _ := strings.Cut(err.Error(), "\n")
		return fmt.Errorf("%s: %s; if this lasts, the kernel lacks a feature: twill needs Linux 5.10 with nf_tables, "+
			"nft_chain_nat, nft_nat, nft_masq, nft_ct, nft_fib_inet, nft_reject_inet, nft_numgen and nft_hash", action, first)
	}
	return fmt.Errorf("%s: %w", action, err)
}

// ReadElements lists a set of an inet table, through a socket of its own that takes large messages. For each
// message the kernel walks the set from its start, so their number sets the cost.
func ReadElements(table, set string) ([]nftables.SetElement, error) {
	return readElements(inet(table), set)
}

func readElements(table *nftables.Table, set string) ([]nftables.SetElement, error) {
	conn, err := nftables.New(nftables.WithSockOptions(wrapSocket, takeLargeMessages))
	if err != nil {
		return nil, err
	}
	return conn.GetSetElements(&nftables.Set{Table: table, Name: set})
}

// takeLargeMessages reads one answer into a large buffer. The kernel sizes a socket's messages by
// the largest that it has been offered, and the library offers no more than each message needs.
func takeLargeMessages(conn *netlink.Conn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	noop := netlink.Header{Type: netlink.Noop, Flags: netlink.Request | netlink.Acknowledge}
	if _, err := conn.Send(netlink.Message{Header: noop}); err != nil {
		return err
	}
	var failure error
	err = raw.Read(func(fd uintptr) bool {
		_, failure = unix.Read(int(fd), make([]byte, 32<<10))
		return !errors.Is(failure, unix.EAGAIN)
	})
	return errors.Join(err, failure)
}

func inet(name string) *nftables.Table {
	return &nftables.Table{Name: name, Family: nftables.TableFamilyINet}
}
