// Package cluster tests clusters on twill's own servers, through the commands that a user runs.
package cluster

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"

	"twill/internal/control/cluster"
	"twill/internal/control/server"
	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/svc"
)

func TestMain(m *testing.M) { labtest.Main(m) }

// bed is machines that have nothing of twill's but its binaries.
type bed struct{ *labtest.Bed }

func newBed(t *testing.T, stack lab.Stack) bed {
	t.Helper()
	t.Parallel()
	b := bed{labtest.Empty(t, lab.Options{Stack: stack})}
	b.StopEtcd()
	return b
}

// launch runs init, join or restore in the foreground.
func launch(t *testing.T, n *lab.Node, args ...string) {
	t.Helper()
	// The server of a command that was killed ends a moment after it.
	labtest.Eventually(t, func() error {
		if server.In(n.Paths.StateDir).Running() {
			return server.ErrRunning
		}
		return nil
	})
	labtest.Check(t, n.StartProcess(n.Command(append(args, "--foreground")...)))
}

func up(t *testing.T, n *lab.Node, args ...string) lab.Status {
	t.Helper()
	launch(t, n, args...)
	return labtest.Ready(t, n)
}

func awaitLog(t *testing.T, n *lab.Node, pattern string) (found string) {
	t.Helper()
	labtest.Eventually(t, func() error {
		if found = regexp.MustCompile(pattern).FindString(n.Log()); found == "" {
			return fmt.Errorf("%s has not printed %s", n.Name, pattern)
		}
		return nil
	})
	return found
}

const tokenPattern = `twill1-\S+`

// first runs init, and returns the token that it prints.
func (b bed) first(t *testing.T, flags ...string) (*lab.Node, string) {
	t.Helper()
	n := b.Machine(t)
	up(t, n, append([]string{"init"}, flags...)...)
	return n, awaitLog(t, n, tokenPattern)
}

func (b bed) join(t *testing.T, args ...string) *lab.Node {
	t.Helper()
	n := b.Machine(t)
	up(t, n, append([]string{"join"}, args...)...)
	if slices.Contains(args, "--server") {
		awaitLog(t, n, `The cluster has \d servers`)
	}
	return n
}

func newToken(t *testing.T, n *lab.Node, flags ...string) string {
	t.Helper()
	return regexp.MustCompile(tokenPattern).FindString(labtest.Twill(t, n, append([]string{"token", "create"}, flags...)...))
}

// eventuallyTwill repeats a command that may meet an election.
func eventuallyTwill(t *testing.T, n *lab.Node, line string) (out string) {
	t.Helper()
	labtest.Eventually(t, func() (err error) {
		out, err = n.Twill(strings.Fields(line)...)
		return err
	})
	return out
}

func parse[T any](t *testing.T, text string) (value T) {
	t.Helper()
	labtest.Check(t, json.Unmarshal([]byte(text), &value))
	return value
}

// createWeb makes a service over the pods whose names start with its own.
func createWeb(t *testing.T, n *lab.Node, name string) svc.Frontend {
	t.Helper()
	s := parse[svc.Service](t, labtest.Twill(t, n, "service", "create", name, "--port", "80:8080", "--selector", "name="+name+"-*", "-o", "json"))
	return lab.At(svc.TCP, s.ClusterIPs[0], 80)
}

// subnets returns each node's first subnet, by name.
func subnets(t *testing.T, n *lab.Node) map[string]netip.Prefix {
	t.Helper()
	all := map[string]netip.Prefix{}
	for _, node := range parse[[]cluster.Node](t, eventuallyTwill(t, n, "node list -o json")) {
		if len(node.Subnets) > 0 {
			all[node.Name] = node.Subnets[0]
		}
	}
	return all
}

func refused(t *testing.T, n *lab.Node, line string, parts ...string) {
	t.Helper()
	_, err := n.Twill(strings.Fields(line)...)
	labtest.Refused(t, err, parts...)
}
