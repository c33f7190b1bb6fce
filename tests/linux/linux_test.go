// Package linux tests, against the real kernel, the packages that read and write a node's links and routes.
package linux

import (
	"net/netip"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"twill/internal/lab/labtest"
	"twill/internal/linux/netns"
	"twill/internal/reconcile/repair"
)

func TestMain(m *testing.M) { labtest.Main(m) }

var prefix, address = netip.MustParsePrefix, netip.MustParseAddr

// A machine is a network namespace with the uplink eth0, at 192.0.2.1/24.
type machine struct {
	*netns.Namespace
	t *testing.T
}

func newMachine(t *testing.T) machine {
	m := machine{labtest.Namespace(t), t}
	labtest.Tool(t, "ip")
	m.sh("ip link set lo up; ip link add eth0 up type veth peer wire; ip link set wire up")
	m.sh("ip address add 192.0.2.1/24 dev eth0")
	return m
}

func (m machine) sh(script string) string {
	m.t.Helper()
	var out []byte
	err := m.Do(func() (err error) {
		out, err = exec.Command("sh", "-ec", "PATH=$PATH:/usr/sbin:/sbin; "+script).CombinedOutput()
		return err
	})
	if err != nil {
		m.t.Fatalf("%s: %v: %s", script, err, out)
	}
	return strings.TrimSpace(string(out))
}

func (m machine) must(f func() error) {
	m.t.Helper()
	labtest.Check(m.t, m.Do(f))
}

// A referee is a witness that refuses some objects, and notes each question.
type referee struct {
	refused, asked []string
}

func (r *referee) allows(kind repair.Kind, name string) bool {
	object := string(kind) + " " + name
	r.asked = append(r.asked, object)
	return !slices.Contains(r.refused, object)
}

// wantAsked checks the questions since the last call.
func (r *referee) wantAsked(t *testing.T, want ...string) {
	t.Helper()
	slices.Sort(r.asked)
	slices.Sort(want)
	if !slices.Equal(r.asked, want) {
		t.Errorf("the witness was asked about %q, want %q", r.asked, want)
	}
	r.asked = nil
}
