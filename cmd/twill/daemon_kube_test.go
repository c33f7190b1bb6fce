package main

import (
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"

	"twill/daemon"
)

func TestKubernetesHasNoDrainDeadlineUnlessOneIsSet(t *testing.T) {
	for args, want := range map[string]time.Duration{
		"":                                      15 * time.Minute,
		"--kube-subnet-mgr":                     daemon.NoDrainDeadline,
		"--kube-subnet-mgr --drain-timeout=15m": 15 * time.Minute,
		"--kube-subnet-mgr --drain-timeout=0":   0,
	} {
		f, flags := newDaemonFlags(), pflag.NewFlagSet("daemon", pflag.ContinueOnError)
		f.addServiceFlags(flags)
		f.addKubernetesFlags(flags)
		if err := flags.Parse(strings.Fields(args)); err != nil {
			t.Fatal(err)
		}
		if err := f.complete(flags); err != nil || f.Routing.DrainTimeout != want {
			t.Errorf("%q gives %s and %v, want %s", args, f.Routing.DrainTimeout, err, want)
		}
	}
}
