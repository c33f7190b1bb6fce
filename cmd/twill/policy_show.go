package main

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"twill/internal/control/store"
	"twill/internal/policy"
	"twill/internal/policy/document"
	"twill/internal/policy/etcd"
	"twill/internal/policy/review"
	"twill/internal/servicefile"
)

func tierCell(s review.Summary) string {
	if s.Priority == nil {
		return s.Tier
	}
	return fmt.Sprint(s.Tier, " ", *s.Priority)
}

// unenforcing names the nodes that enforce nothing.
func unenforcing(nodes []etcd.Node) (names []string) {
	for _, n := range nodes {
		if n.Shortfall() != "" {
			names = append(names, n.Name)
		}
	}
	return names
}

func showPolicy(c *review.Cluster, d document.Document, nodes []etcd.Node) review.Detail {
	p, _ := d.Policy() // One with a mistake is shown as the nodes enforce it.
	return c.Detail(p, unenforcing(nodes))
}

// A policyListing is all that the store has of network policy.
type policyListing struct {
	etcd.Update
	inventory *policy.Inventory
	nodes     []etcd.Node
}

func readPolicies(ctx context.Context, s *store.Store) (l policyListing, err error) {
	policies := etcd.New(s)
	if l.Update, err = policies.Policies(ctx); err != nil {
		return l, err
	}
	if l.nodes, err = policies.Nodes(ctx); err != nil {
		return l, err
	}
	l.inventory, err = policies.Inventory(ctx)
	return l, err
}

// namespaces returns those that have labels, by name.
func (l policyListing) namespaces() (namespaces []document.Namespace) {
	all := l.inventory.Namespaces.All()
	for _, name := range slices.Sorted(maps.Keys(all)) {
		if len(all[name]) > 0 {
			namespaces = append(namespaces, document.Namespace{Name: name, Labels: all[name].Map()})
		}
	}
	return namespaces
}

func newPolicyListCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the network policies, and name the nodes that enforce none", Args: cobra.NoArgs}
	output := addOutputFlag(cmd.Flags(), formatYAML)
	withStore(cmd, func(cmd *cobra.Command, _ []string, s *store.Store) error {
		all, err := readPolicies(cmd.Context(), s)
		if err != nil {
			return err
		}
		documents := slices.SortedFunc(maps.Values(all.Put), func(a, b document.Document) int { return a.ID().Compare(b.ID()) })
		if output.format == formatYAML {
			err = printPolicyYAML(cmd.OutOrStdout(), all.namespaces(), documents...)
		} else {
			cluster, listed := review.New(all.inventory), []review.Summary{}
			for _, d := range documents {
				p, _ := d.Policy() // One with a mistake is shown as the nodes enforce it.
				listed = append(listed, cluster.Summary(p, unenforcing(all.nodes)))
			}
			err = show(cmd, output, listed, func(p *page) { p.policies(listed, all.namespaces()) })
		}
		warnOfNodes(cmd, all.nodes)
		for _, id := range slices.SortedFunc(maps.Keys(all.Unreadable), policy.ID.Compare) {
			warnf(cmd, "policy %q cannot be read: %v", id, all.Unreadable[id])
			err = cmp.Or(err, error(exitStatus(statusFailure)))
		}
		return err
	})
	return watchable(orOnKubernetes(cmd, output, listKubernetesPolicies))
}

func newPolicyShowCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "show [NAMESPACE/]NAME",
		Short: "Show a network policy, with the pods that it picks and admits; -o yaml gives a file for `twill apply`",
		Args:  cobra.ExactArgs(1),
	}
	output := addOutputFlag(cmd.Flags(), formatYAML)
	withStore(cmd, func(cmd *cobra.Command, args []string, s *store.Store) error {
		all, err := readPolicies(cmd.Context(), s)
		if err != nil {
			return err
		}
		id, err := findPolicy(all.Update, args[0])
		switch {
		case err != nil:
			return err
		case all.Unreadable[id] != nil:
			return fmt.Errorf("policy %q cannot be read: %w", id, all.Unreadable[id])
		case output.format == formatYAML:
			return printPolicyYAML(cmd.OutOrStdout(), nil, all.Put[id])
		}
		warnOfNodes(cmd, all.nodes)
		shown := showPolicy(review.New(all.inventory), all.Put[id], all.nodes)
		return show(cmd, output, shown, func(p *page) { p.policy(shown) })
	})
	return watchable(orOnKubernetes(cmd, output, showKubernetesPolicy))
}

func printPolicyYAML(w io.Writer, namespaces []document.Namespace, policies ...document.Document) error {
	var texts [][]byte
	for _, n := range namespaces {
		text, err := servicefile.MarshalNamespace(n)
		if err != nil {
			return err
		}
		texts = append(texts, text)
	}
	for _, d := range policies {
		text, err := servicefile.MarshalPolicy(d)
		if err != nil {
			return err
		}
		texts = append(texts, text)
	}
	_, err := w.Write(bytes.Join(texts, []byte("---\n")))
	return err
}

func (p *page) policies(policies []review.Summary, namespaces []document.Namespace) {
	rows := [][]string{{"NAME", "TIER", "ISOLATES", "PODS", "PICKS"}}
	for _, l := range policies {
		rows = append(rows, []string{l.ID().String(), tierCell(l), cmp.Or(strings.Join(l.Isolates, ","), "-"), fmt.Sprint(l.PodCount), l.Subject})
	}
	p.table(rows)
	if len(namespaces) == 0 {
		return
	}
	rows = [][]string{{"NAMESPACE", "LABELS"}}
	for _, n := range namespaces {
		rows = append(rows, []string{n.Name, strings.ReplaceAll(pairsCell(n.Labels), ",", ", ")})
	}
	p.WriteString("\n")
	p.table(rows)
}

func (p *page) policy(s review.Detail) {
	rows := [][]string{{"Name", s.ID().String()}, {"Tier", tierCell(s.Summary)}, {"Picks", s.Subject}, {"", podsCell(s.Pods)}}
	for _, way := range policy.Directions {
		title, word := [...]string{"Ingress", "Egress"}[way], [...]string{"from", "to"}[way]
		before := len(rows)
		for _, r := range s.Rules {
			if r.Direction != way.String() {
				continue
			}
			peers, ports := cmp.Or(strings.Join(r.Peers, ", or "), "anywhere"), cmp.Or(strings.Join(r.Ports, ", "), "any port")
			text := fmt.Sprintf("%s %s %s, on %s", r.Action, word, peers, ports)
			if r.Name != "" {
				text = r.Name + ": " + text
			}
			rows, title = append(rows, []string{title, text}, []string{"", podsCell(r.Pods)}), ""
		}
		switch {
		case !slices.Contains(s.Isolates, way.String()):
		case len(rows) > before:
			rows = append(rows, []string{title, "Deny the rest, unless another policy accepts it"})
		default:
			rows = append(rows, []string{title, "Deny all, unless another policy accepts it"})
		}
	}
	p.table(rows)
}

// podsCell leaves a long list to -o json.
func podsCell(pods []review.Pod) string {
	const most = 20
	var names []string
	for _, pod := range pods[:min(len(pods), most)] {
		names = append(names, printable(pod.String()))
	}
	if len(pods) > most {
		names = append(names, fmt.Sprintf("and %d more", len(pods)-most))
	}
	return "now: " + cmp.Or(strings.Join(names, ", "), "no pod")
}
