package endpoints

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"

	overlay "twill/internal/diagnose/probe"
	"twill/svc"
)

// A subject is one endpoint. Another pod at the same address is another.
type subject struct {
	addr netip.Addr
	pod  string
}

// A question is what a probe asks.
type question struct {
	at    netip.AddrPort
	check svc.Check
	// presence takes a refusal for an answer.
	presence bool
}

type probe struct {
	question
	stop     context.CancelFunc
	answered bool
	failure  string
	// barred says that network policy keeps the check from the endpoint, which then has no verdict.
	barred bool
}

// probes runs the checks of all services. It is safe for concurrent use.
type probes struct {
	log *slog.Logger
	// changed is called, with no lock held, after a verdict in a service has changed.
	changed func(svc.ID)
	// try asks one question, within the context's time.
	try     func(context.Context, question) error
	bars    func(netip.AddrPort) (netip.Addr, bool)
	running sync.WaitGroup

	mu  sync.Mutex
	all map[svc.ID]map[subject]*probe
}

func newProbes(log *slog.Logger, bars func(netip.AddrPort) (netip.Addr, bool), changed func(svc.ID)) *probes {
	return &probes{log: log, bars: bars, changed: changed, try: try, all: map[svc.ID]map[subject]*probe{}}
}

// verdict returns why an endpoint is out, or "".
func (p *probes) verdict(id svc.ID, who subject) (failure string, answered bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if probe := p.all[id][who]; probe != nil {
		return probe.failure, probe.answered
	}
	return "", false
}

// set makes these the only probes of a service. One whose question changes keeps its verdict meanwhile.
func (p *probes) set(id svc.ID, wanted map[subject]question) {
	p.mu.Lock()
	defer p.mu.Unlock()
	old, now := p.all[id], map[subject]*probe{}
	for who, probe := range old {
		if wanted[who] == probe.question {
			now[who] = probe
		} else {
			probe.stop()
		}
	}
	for who, q := range wanted {
		if now[who] != nil {
			continue
		}
		ctx, stop := context.WithCancel(context.Background())
		fresh := &probe{question: q, stop: stop}
		if before := old[who]; before != nil {
			fresh.answered, fresh.failure = before.answered, before.failure
		}
		now[who] = fresh
		p.running.Go(func() { p.run(ctx, id, fresh) })
	}
	p.all[id] = now
	if len(now) == 0 {
		delete(p.all, id)
	}
}

func (p *probes) close() {
	p.mu.Lock()
	for _, service := range p.all {
		for _, probe := range service {
			probe.stop()
		}
	}
	p.mu.Unlock()
	p.running.Wait()
}

func (p *probes) run(ctx context.Context, id svc.ID, probe *probe) {
	ticker := time.NewTicker(probe.check.Interval())
	defer ticker.Stop()
	for failures := 0; ; {
		q, barred := p.route(probe.question)
		err := p.ask(ctx, q)
		if ctx.Err() != nil {
			return
		}
		failures++
		if err == nil {
			failures = 0
		}
		if (failures == 0 || failures >= probe.check.Limit()) && p.settle(id, probe, barred, err) {
			p.changed(id)
		}
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
	}
}

// route returns what to ask. Where network policy drops the check, silence says nothing of the pod, and all that can be
// found out is whether its node is there.
func (p *probes) route(q question) (_ question, barred bool) {
	if p.bars == nil {
		return q, false
	}
	node, barred := p.bars(q.at)
	if barred {
		q.at, q.check.Path, q.presence = netip.AddrPortFrom(node, overlay.Port), "", true
	}
	return q, barred
}

// settle records a verdict, and reports whether it is news. Another reason for the same is not.
func (p *probes) settle(id svc.ID, probe *probe, barred bool, err error) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if barred && !probe.barred {
		p.log.Warn("network policy keeps this node's check from an endpoint, so only its node is checked", "service", id, "endpoint", probe.at)
	}
	probe.barred = barred
	switch {
	case barred && err == nil:
		news := probe.answered
		probe.answered, probe.failure = false, ""
		return news
	case probe.answered && (probe.failure == "") == (err == nil):
		return false
	case err != nil:
		probe.failure = err.Error()
		p.log.Warn("endpoint taken out", "service", id, "endpoint", probe.at, "error", err)
	case probe.answered:
		probe.failure = ""
		p.log.Info("endpoint brought back", "service", id, "endpoint", probe.at)
	}
	probe.answered = true
	return true
}

func (p *probes) ask(ctx context.Context, q question) error {
	ctx, cancel := context.WithTimeout(ctx, q.check.Interval())
	defer cancel()
	err := p.try(ctx, q)
	switch errno, _ := errors.AsType[syscall.Errno](err); {
	case err == nil || q.presence && errno == syscall.ECONNREFUSED:
		return nil
	case ctx.Err() != nil || errors.Is(err, os.ErrDeadlineExceeded):
		err = fmt.Errorf("no answer in %s", q.check.Interval())
	case errno != 0:
		err = errno
	}
	if q.presence {
		return fmt.Errorf("its node is out of touch: %w", err)
	}
	return err
}

func try(ctx context.Context, q question) error {
	if q.check.Path == "" {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", q.at.String())
		if err == nil {
			_ = conn.Close()
		}
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+q.at.String()+q.check.Path, nil)
	if err != nil {
		return err
	}
	request.Header.Set("User-Agent", "twill-health-check")
	// A bare transport follows no redirect and uses no proxy.
	response, err := (&http.Transport{DisableKeepAlives: true, MaxResponseHeaderBytes: 64 << 10}).RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode >= http.StatusBadRequest {
		return fmt.Errorf("HTTP status %d", response.StatusCode)
	}
	return nil
}
