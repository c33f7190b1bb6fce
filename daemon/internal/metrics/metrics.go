// Package metrics holds what a daemon tells Prometheus. No label has more values in a larger cluster
// than the bounds here allow.
package metrics

import (
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"twill/internal/reconcile/repair"
)

// Metrics is one daemon's. It is safe for concurrent use.
type Metrics struct {
	Peers, Services Loop

	registry *prometheus.Registry
	repairs  *prometheus.CounterVec
}

// A Loop measures one of those that program the kernel.
type Loop struct {
	full, partial, delay prometheus.Observer
	errors               prometheus.Counter
}

// New returns metrics that call look at each scrape, for what is not counted as it happens.
func New(look func() Snapshot) *Metrics {
	m := &Metrics{registry: prometheus.NewRegistry()}
	m.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), newCollector(look))
	with, seconds := promauto.With(m.registry), prometheus.ExponentialBuckets(0.00025, 4, 10)
	took := with.NewHistogramVec(prometheus.HistogramOpts{
		Name: "twill_sync_duration_seconds", Help: "Time of one pass that programs the kernel: a full comparison, or a partial change.", Buckets: seconds,
	}, []string{"loop", "kind"})
	delay := with.NewHistogramVec(prometheus.HistogramOpts{
		Name: "twill_programming_delay_seconds", Help: "Time from this node hearing of a change until the kernel has it.", Buckets: seconds,
	}, []string{"loop"})
	failed := with.NewCounterVec(prometheus.CounterOpts{Name: "twill_sync_errors_total", Help: "Passes that failed."}, []string{"loop"})
	for name, l := range map[string]*Loop{"peers": &m.Peers, "services": &m.Services} {
		*l = Loop{took.WithLabelValues(name, "full"), took.WithLabelValues(name, "partial"), delay.WithLabelValues(name), failed.WithLabelValues(name)}
	}
	m.repairs = with.NewCounterVec(prometheus.CounterOpts{Name: "twill_repairs_total", Help: "Things of twill's that something else changed, and twill put right."}, []string{"kind"})
	for _, kind := range repair.Kinds() {
		m.repairs.WithLabelValues(string(kind))
	}
	return m
}

// Handler serves the metrics. A scrape reads the kernel, so few may run at once.
func (m *Metrics) Handler() http.Handler {
	return promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4, ErrorHandling: promhttp.ContinueOnError})
}

// Repaired counts a repair.
func (m *Metrics) Repaired(kind repair.Kind) { m.repairs.WithLabelValues(string(kind)).Inc() }

// Time runs and measures one pass.
func (l Loop) Time(full bool, pass func() error) error {
	start, took := time.Now(), l.partial
	if full {
		took = l.full
	}
	err := pass()
	if took.Observe(time.Since(start).Seconds()); err != nil {
		l.errors.Inc()
	}
	return err
}

// Programmed notes that the kernel has a change that was heard of at some time. The zero Time is none.
func (l Loop) Programmed(heard time.Time) {
	if !heard.IsZero() {
		l.delay.Observe(time.Since(heard).Seconds())
	}
}
