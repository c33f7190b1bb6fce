// Package migrate says, before a takeover, what it would change and what stands in its way. It
// changes nothing.
package migrate

import (
	"fmt"
	"slices"
)

// A Report is what a check found.
type Report struct {
	// Stage is empty if no cluster was asked.
	Stage Stage `json:"stage,omitempty"`
	// Blockers must be dealt with first.
	Blockers []string `json:"blockers"`
	Warnings []string `json:"warnings"`
	Changes  []string `json:"changes"`
	// Settings is the daemon's flags that keep what kube-proxy's config asks for.
	Settings map[string]string `json:"settings"`
	Steps    []Step            `json:"steps"`
	// DormantPolicies names the network policies that twill would enforce once it is asked to.
	DormantPolicies []string `json:"dormantPolicies"`

	// Helm, set before a check, has the steps install the chart and not the plain manifests.
	Helm bool `json:"-"`
	// hasNode says that twill already runs this machine.
	hasNode bool
	// policyWaits says that the steps must not turn network policy on, which could cut connections.
	policyWaits bool
}

// A Step is something to do, with the commands that do it.
type Step struct {
	Text     string   `json:"text"`
	Commands []string `json:"commands,omitempty"`
}

// NewReport returns a report with nothing in it.
func NewReport() *Report {
	return &Report{
		Blockers: []string{}, Changes: []string{}, Settings: map[string]string{}, Steps: []Step{},
		Warnings: []string{}, DormantPolicies: []string{},
	}
}

func add(list *[]string, format string, args ...any) {
	if text := fmt.Sprintf(format, args...); !slices.Contains(*list, text) {
		*list = append(*list, text)
	}
}
