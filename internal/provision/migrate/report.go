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

	// Helm, set before a check, has the steps install the chart and not the plain manifests.
	Helm bool `json:"-"`
	// hasNode says that twill already runs this machine.
	hasNode bool
}

// A Step is something to do, with the commands that do it.
type Step struct {
	Text     string   `json:"text"`
	Commands []string `json:"commands,omitempty"`
}

// NewReport returns a report with what holds for every cluster.
func NewReport() *Report {
	return &Report{
		Blockers: []string{}, Changes: []string{}, Settings: map[string]string{}, Steps: []Step{},
		Warnings: []string{"Twill does not enforce NetworkPolicy, and nor does flannel. A controller that does goes on working beside it."},
	}
}

func add(list *[]string, format string, args ...any) {
	if text := fmt.Sprintf(format, args...); !slices.Contains(*list, text) {
		*list = append(*list, text)
	}
}
