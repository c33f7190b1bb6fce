package document

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"sigs.k8s.io/network-policy-api/apis/v1alpha2"
	"sigs.k8s.io/yaml"

	"twill/internal/policy"
)

type example struct{ name, spec, want, mistakes string }

var namespaced = []example{
	{"no types and no rules", `{}`, "x:/ isolates ingress", ""},
	{"an egress rule implies both types", `{egress: [{}]}`, "x:/ isolates ingress isolates egress egress[0] Accept [] []", ""},
	{"rules of an unlisted direction", `{policyTypes: [Ingress], egress: [{}]}`, "x:/ isolates ingress", ""},
	{"selectors", `{podSelector: {matchLabels: {b: "2", a: "1"}}, ingress: [{from: [{podSelector: {}}, {namespaceSelector: {}},
		{namespaceSelector: {matchExpressions: [{key: ns, operator: NotIn, values: [z, w]}]}, podSelector: {matchLabels: {p: b}}}]}]}`,
		"x:/a=1, b=2 isolates ingress ingress[0] Accept [x:/ :/ :ns notin (w,z)/p=b] []", ""},
	{"ports", `{ingress: [{ports: [{port: 80}, {protocol: UDP}, {port: 80, endPort: 81, protocol: SCTP}, {port: web}]}]}`,
		"x:/ isolates ingress ingress[0] Accept [] [80/tcp 0-65535/udp 80-81/sctp web/tcp]", ""},
	{"a block", `{ingress: [{from: [{ipBlock: {cidr: 10.0.0.0/8, except: [10.1.0.0/16]}}]}]}`,
		"x:/ isolates ingress ingress[0] Accept [{10.0.0.0/8 [10.1.0.0/16]}] []", ""},
	{"host bits", `{ingress: [{from: [{ipBlock: {cidr: 10.0.0.1/8}}]}]}`,
		"x:/ isolates ingress ingress[0] Accept [{10.0.0.0/8 []}] []", "spec.ingress[0].from[0].ipBlock.cidr"},
	{"a bad exception", `{ingress: [{from: [{ipBlock: {cidr: 10.0.0.0/8, except: [11.0.0.0/16]}}]}]}`,
		"x:/ isolates ingress", "spec.ingress[0].from[0].ipBlock.except[0]"},
	{"an empty peer beside a good one", `{ingress: [{from: [{}]}, {from: [{}, {podSelector: {}}]}]}`,
		"x:/ isolates ingress ingress[1] Accept [x:/] []", "spec.ingress[0].from[0] spec.ingress[1].from[0]"},
	{"a block with a selector", `{ingress: [{from: [{podSelector: {}, ipBlock: {cidr: "::/0"}}]}]}`,
		"x:/ isolates ingress", "spec.ingress[0].from[0]"},
	{"bad ports", `{ingress: [{ports: [{port: 65616}, {port: 81, endPort: 80}, {endPort: 9}, {protocol: tcp}, {port: "80"}]}]}`,
		"x:/ isolates ingress", "spec.ingress[0].ports[0].port spec.ingress[0].ports[1].endPort " +
			"spec.ingress[0].ports[2].endPort spec.ingress[0].ports[3].protocol spec.ingress[0].ports[4].port"},
	{"a bad subject", `{podSelector: {matchExpressions: [{key: a, operator: Is}]}, ingress: [{}]}`,
		"x:/ isolates ingress", "spec.podSelector.matchExpressions[0].operator"},
	{"a bad type", `{policyTypes: [egress], egress: [{}]}`, "x:/ isolates ingress isolates egress", "spec.policyTypes[0]"},
}

const admin = "tier: Admin, priority: 7, subject: {namespaces: {}}, "

var clusterWide = []example{
	{"peers", `{tier: Baseline, priority: 9, subject: {pods: {podSelector: {matchLabels: {a: b}}}}, egress: [{action: Pass,
		to: [{nodes: {matchLabels: {k: v}}}, {networks: [10.0.0.0/8, "::/0"]}, {namespaces: {matchLabels: {ns: w}}}]}]}`,
		"Baseline 9 :/a=b egress[0] Pass [nodes k=v {10.0.0.0/8 []} {::/0 []} :ns=w/] []", ""},
	{"protocols", `{` + admin + `ingress: [{action: Deny, from: [{namespaces: {}}], protocols: [{destinationNamedPort: web},
		{udp: {destinationPort: {number: 53}}}, {sctp: {destinationPort: {range: {start: 1, end: 2}}}}]}]}`,
		"Admin 7 :/ ingress[0] Deny [:/] [web/tcp web/udp web/sctp 53/udp 1-2/sctp]", ""},
	{"unknown peers", `{` + admin + `ingress: [{action: Accept, from: [{namespaces: {}}, {}]},
		{action: Pass, from: [{}], protocols: [{destinationNamedPort: web}]}]}`,
		"Admin 7 :/ ingress[1] Deny [] []", "spec.ingress[0].from[1] spec.ingress[1].from[0]"},
	{"domain names", `{` + admin + `egress: [{action: Accept, to: [{domainNames: [example.com]}]}]}`,
		"Admin 7 :/", "spec.egress[0].to[0].domainNames"},
	{"no peers", `{` + admin + `egress: [{action: Accept}]}`, "Admin 7 :/", "spec.egress[0].to"},
	{"an unknown protocol", `{` + admin + `egress: [{action: Pass, to: [{networks: [10.0.0.0/8]}], protocols: [{}]}]}`,
		"Admin 7 :/ egress[0] Deny [{10.0.0.0/8 []}] []", "spec.egress[0].protocols[0]"},
	{"an unknown action", `{` + admin + `ingress: [{action: Allow, from: [{namespaces: {}}]}]}`,
		"Admin 7 :/ ingress[0] Deny [:/] []", "spec.ingress[0].action"},
	{"a bad place", `{tier: Top, priority: 1001, ingress: [{action: Accept, from: [{namespaces: {}}]},
		{action: Pass, from: [{namespaces: {}}]}]}`, "Admin 0 :/ ingress[1] Deny [:/] []", "spec.tier spec.priority spec.subject"},
}

func readNamespaced(spec string) (*policy.Policy, field.ErrorList, error) {
	var d networkingv1.NetworkPolicy
	d.Namespace, d.Name = "x", "p"
	err := yaml.Unmarshal([]byte(spec), &d.Spec)
	p, mistakes := NetworkPolicy(&d)
	return p, mistakes, err
}

func readClusterWide(spec string) (*policy.Policy, field.ErrorList, error) {
	var d v1alpha2.ClusterNetworkPolicy
	d.Name = "p"
	err := yaml.Unmarshal([]byte(spec), &d.Spec)
	p, mistakes := ClusterNetworkPolicy(&d)
	return p, mistakes, err
}

func describe(p *policy.Policy) string {
	pods := func(s policy.PodSelector) string { return fmt.Sprintf("%s:%s/%s", s.Namespace, s.Namespaces, s.Pods) }
	text := pods(p.Subject)
	if p.Tier != policy.Namespaced {
		text = fmt.Sprintf("%s %d %s", p.Tier, p.Priority, text)
	}
	for _, way := range policy.Directions {
		if p.Isolates[way] {
			text += " isolates " + way.String()
		}
		for _, rule := range p.Rules[way] {
			var peers []string
			for _, peer := range rule.Peers {
				switch {
				case peer.Pods != nil:
					peers = append(peers, pods(*peer.Pods))
				case peer.Nodes != nil:
					peers = append(peers, "nodes "+peer.Nodes.String())
				default:
					peers = append(peers, fmt.Sprint(*peer.Block))
				}
			}
			text += fmt.Sprintf(" %s[%d] %s %v %v", way, rule.Index, rule.Action, peers, rule.Ports)
		}
	}
	return text
}

func try(t *testing.T, examples []example, read func(string) (*policy.Policy, field.ErrorList, error)) {
	for _, e := range examples {
		t.Run(e.name, func(t *testing.T) {
			p, mistakes, err := read(strings.ReplaceAll(e.spec, "\t", " "))
			if err != nil {
				t.Fatal(err)
			}
			if got := describe(p); got != e.want {
				t.Errorf("the policy is %q, not %q", got, e.want)
			}
			var fields []string
			for _, mistake := range mistakes {
				fields = append(fields, mistake.Field)
			}
			if strings.Join(slices.Compact(fields), " ") != e.mistakes {
				t.Errorf("the mistakes are %v, and should be in %q", mistakes, e.mistakes)
			}
		})
	}
}

func TestNetworkPolicy(t *testing.T)        { try(t, namespaced, readNamespaced) }
func TestClusterNetworkPolicy(t *testing.T) { try(t, clusterWide, readClusterWide) }

// Whatever is read, the compiler gets a policy that keeps the model's rules.
func FuzzDocuments(f *testing.F) {
	for _, e := range slices.Concat(namespaced, clusterWide) {
		f.Add(strings.ReplaceAll(e.spec, "\t", " "))
	}
	f.Fuzz(func(t *testing.T, spec string) {
		p, _, _ := readNamespaced(spec)
		if p.Isolates == [2]bool{} {
			t.Error("a NetworkPolicy isolates nothing")
		}
		wide, _, _ := readClusterWide(spec)
		for _, rule := range slices.Concat(wide.Rules[:]...) {
			if rule.Action != policy.Deny && len(rule.Peers) == 0 {
				t.Errorf("%s for every address", rule.Action)
			}
		}
		for _, rule := range slices.Concat(p.Rules[0], p.Rules[1], wide.Rules[0], wide.Rules[1]) {
			for _, port := range rule.Ports {
				if port.First > port.Last || port.Name == "" && port.Last == 0 {
					t.Errorf("the port %s", port)
				}
			}
			for _, peer := range rule.Peers {
				b := peer.Block
				if b == nil {
					continue
				}
				outside := func(p netip.Prefix) bool { return !b.CIDR.Contains(p.Addr()) }
				if !b.CIDR.IsValid() || b.CIDR != b.CIDR.Masked() || slices.ContainsFunc(b.Except, outside) {
					t.Errorf("the block %v", *b)
				}
			}
		}
	})
}
