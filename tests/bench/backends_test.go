package bench

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/subnet"
	"twill/svc"
)

const (
	rounds      = 31
	roundLength = time.Second / 2
	roundTrips  = 500
	sinkPort    = 9
)

// A path is two pods on two nodes, with what each round has measured between them.
type path struct {
	from, to  *lab.Pod
	gigabits  []float64
	roundTrip []time.Duration
}

func newPath(b *testing.B, backend subnet.BackendType, flannel bool) *path {
	o := labtest.On("nftables", lab.IPv4)
	o.Backend = lab.BackendOf(backend)
	bed := labtest.Empty(b, o)
	var pods []*lab.Pod
	for _, name := range []string{"from", "to"} {
		n := bed.Machine(b)
		if flannel {
			bed.StartFlannel(b, n)
		} else {
			labtest.Start(b, n)
		}
		pods = append(pods, labtest.Pod(b, n, name))
	}
	labtest.ReachPod(b, pods[0].Host, pods[1].Host)
	return &path{from: pods[0], to: pods[1]}
}

func (p *path) measure(b *testing.B) {
	p.gigabits = append(p.gigabits, p.stream(b))
	conn := labtest.Dial(b, p.from.Host, lab.At(svc.TCP, p.to.Addrs[0], labtest.EchoPort))
	start := time.Now()
	for range roundTrips {
		_, err := conn.Ask(0)
		labtest.Check(b, err)
	}
	p.roundTrip = append(p.roundTrip, time.Since(start)/roundTrips)
}

// stream returns the rate at which the receiver reads one TCP stream, in Gbit/s.
func (p *path) stream(b *testing.B) float64 {
	var (
		listener net.Listener
		sender   net.Conn
	)
	address := netip.AddrPortFrom(p.to.Addrs[0], sinkPort).String()
	labtest.Check(b, p.to.Do(func() (err error) { listener, err = net.Listen("tcp", address); return err }))
	defer listener.Close()
	labtest.Check(b, p.from.Do(func() (err error) { sender, err = net.Dial("tcp", address); return err }))
	defer sender.Close()
	receiver, err := listener.Accept()
	labtest.Check(b, err)
	defer receiver.Close()
	const chunk = 128 << 10
	go func() {
		for data, err := make([]byte, chunk), error(nil); err == nil; {
			_, err = sender.Write(data)
		}
	}()
	labtest.Check(b, receiver.SetDeadline(time.Now().Add(roundLength)))
	// The plain types keep io.CopyBuffer to the buffer that it is given.
	received, err := io.CopyBuffer(struct{ io.Writer }{io.Discard}, struct{ io.Reader }{receiver}, make([]byte, chunk))
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		b.Fatal(err)
	}
	return float64(received) * 8 / 1e9 / roundLength.Seconds()
}

func BenchmarkBackends(b *testing.B) {
	t := newTable("One TCP stream between pods on two nodes; IPv4, nftables engine; medians of 31 alternating rounds.")
	defer t.Flush()
	t.row("backend\ttwill Gbit/s\tflannel Gbit/s\tratio\tratio by round\ttwill round trip\tflannel round trip")
	for _, backend := range []subnet.BackendType{subnet.VXLAN, subnet.HostGW, subnet.UDP} {
		paths := []*path{newPath(b, backend, false)}
		if os.Getenv("FLANNELD") != "" {
			paths = append(paths, newPath(b, backend, true))
		}
		for round := range rounds {
			for i := range paths {
				paths[(round+i)%len(paths)].measure(b)
			}
		}
		ours, theirs := paths[0], paths[len(paths)-1]
		if ours == theirs {
			t.row("%s\t%.2f\tFLANNELD is not set\t\t\t%s\t", backend, median(ours.gigabits), median(ours.roundTrip).Round(time.Microsecond))
			continue
		}
		var ratios []float64
		for i := range rounds {
			ratios = append(ratios, ours.gigabits[i]/theirs.gigabits[i])
		}
		t.row("%s\t%.2f\t%.2f\t%.2f\t%.2f to %.2f\t%s\t%s", backend, median(ours.gigabits), median(theirs.gigabits),
			median(ours.gigabits)/median(theirs.gigabits), slices.Min(ratios), slices.Max(ratios),
			median(ours.roundTrip).Round(time.Microsecond), median(theirs.roundTrip).Round(time.Microsecond))
	}
}
