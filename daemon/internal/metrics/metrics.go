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

	"twill/internal/reconcile/loop"
)

// Metrics is one daemon's. It is safe for concurrent use.
type Metrics struct {
	registry     *prometheus.Registry
	took, delay  *prometheus.HistogramVec
	failed       *prometheus.CounterVec
	passes, busy *prometheus.CounterVec
}

// New returns metrics of the process, and of no loop yet.
func New() *Metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	histogram := func(name, help string, labels ...string) *prometheus.HistogramVec {
		options := prometheus.HistogramOpts{Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(0.00025, 4, 10)}
		return promauto.With(registry).NewHistogramVec(options, labels)
	}
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return promauto.With(registry).NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	return &Metrics{
		registry: registry,
		took: histogram("twill_sync_duration_seconds",
			"Time of one pass that programs the kernel: a full comparison, or a partial change.", "loop", "kind"),
		delay:  histogram("twill_programming_delay_seconds", "Time from this node hearing of a change until the kernel has it.", "loop"),
		failed: counter("twill_sync_errors_total", "Passes that failed.", "loop"),
		passes: counter("twill_loop_passes_total", "Passes of each of the daemon's loops.", "loop", "result"),
		busy:   counter("twill_loop_busy_seconds_total", "Time that each loop has spent in its passes.", "loop"),
	}
}

// Describe has look called at each scrape, for what is not counted as it happens.
func (m *Metrics) Describe(look func() Snapshot) { m.registry.MustRegister(newCollector(look)) }

// Handler serves the metrics. A scrape reads the kernel, so few may run at once.
func (m *Metrics) Handler() http.Handler {
	return promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4, ErrorHandling: promhttp.ContinueOnError})
}

// Meter returns that of a loop. The loops that follow the cluster into the kernel have histograms too.
func (m *Metrics) Meter(name string) loop.Meter {
	counts := counters{
		succeeded: m.passes.WithLabelValues(name, "success"),
		failed:    m.passes.WithLabelValues(name, "failure"),
		busy:      m.busy.WithLabelValues(name),
	}
	if name != "peers" && name != "services" && name != "policy" {
		return counts
	}
	return histograms{
		counters: counts,
		full:     m.took.WithLabelValues(name, "full"),
		partial:  m.took.WithLabelValues(name, "partial"),
		delay:    m.delay.WithLabelValues(name),
		errors:   m.failed.WithLabelValues(name),
	}
}

type counters struct{ succeeded, failed, busy prometheus.Counter }

func (c counters) Passed(_ bool, took time.Duration, err error) {
	c.busy.Add(took.Seconds())
	if err != nil {
		c.failed.Inc()
	} else {
		c.succeeded.Inc()
	}
}

func (counters) Applied(time.Duration) {}

type histograms struct {
	counters
	full, partial, delay prometheus.Observer
	errors               prometheus.Counter
}

func (h histograms) Passed(full bool, took time.Duration, err error) {
	h.counters.Passed(full, took, err)
	if full {
		h.full.Observe(took.Seconds())
	} else {
		h.partial.Observe(took.Seconds())
	}
	if err != nil {
		h.errors.Inc()
	}
}

func (h histograms) Applied(delay time.Duration) { h.delay.Observe(delay.Seconds()) }
