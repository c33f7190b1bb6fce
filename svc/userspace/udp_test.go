package userspace

import (
	"net"
	"net/netip"
	"runtime"
	"sync"
	"testing"
	"time"

	"twill/svc"
)

// Each datagram arrives just as the session that served the one before finds its queue empty.
func TestADatagramThatArrivesAsItsSessionEndsIsServed(t *testing.T) {
	var (
		all     sessions
		client  netip.AddrPort
		workers sync.WaitGroup
	)
	defer workers.Wait()
	served := make(chan struct{}, 1)
	for i := range 100_000 {
		if queue, isNew := all.enqueue(client, nil); isNew {
			workers.Go(func() {
				for !all.endIfIdle(client) {
					<-queue
					served <- struct{}{}
				}
			})
		}
		// Spinning keeps this goroutine on a processor of its own.
		for deadline := time.Now().Add(10 * time.Second); len(served) == 0; runtime.Gosched() {
			if time.Now().After(deadline) {
				t.Fatalf("datagram %d was never served", i)
			}
		}
		<-served
	}
}

func TestAnExchangeThatHasEndedLeavesTheQueueToTheNext(t *testing.T) {
	left, err := net.ListenUDP("udp", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer left.Close()
	e := &Engine{closing: t.Context()}
	e.udpRoom.size = 1
	defer e.workers.Wait()
	// The route does not have the endpoint, so each exchange ends as it starts.
	p := newPool(&svc.Route{Frontend: svc.Frontend{Protocol: svc.UDP}})
	queue := make(chan []byte, 1)
	queue <- []byte("waiting")
	for range 50 {
		e.exchange(p, netip.AddrPort{}, left.LocalAddr().(*net.UDPAddr).AddrPort(), nil, queue)
		if len(queue) == 0 {
			t.Fatal("the datagram went to an endpoint that has left")
		}
	}
}
