package servicefile

import (
	"reflect"
	"strings"
	"testing"
)

const (
	networkPolicy = `apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: db}
spec:
  podSelector: {matchLabels: {app: db}}
  ingress:
    - from:
        - ipBlock: {cidr: 192.0.2.0/24}
      ports:
        - port: 5432
`
	clusterPolicy = `apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata: {name: db}
spec:
  tier: Admin
  priority: 0
  subject: {namespaces: {}}
  egress:
    - action: Deny
      to:
        - pods: {podSelector: {}}
`
	namespace = "apiVersion: v1\nkind: Namespace\nmetadata: {name: shop, labels: {team: sales}}\n"
)

func TestPoliciesComeBackAsTheyAreWritten(t *testing.T) {
	first, err := read(strings.Join([]string{networkPolicy, clusterPolicy, namespace}, "---\n"))
	if err != nil || len(first.Notes) > 0 || len(first.Policies) != 2 || first.Policies[0].ID().String() != "default/db" {
		t.Fatalf("got %+v, %v", first, err)
	}
	one, _ := MarshalPolicy(first.Policies[0])
	two, _ := MarshalPolicy(first.Policies[1])
	three, _ := MarshalNamespace(first.Namespaces[0])
	text := strings.Join([]string{string(one), string(two), string(three)}, "---\n")
	again, err := read(text)
	if err != nil || !reflect.DeepEqual(first.Policies, again.Policies) || !reflect.DeepEqual(first.Namespaces, again.Namespaces) {
		t.Errorf("got %+v, %v, from:\n%s", again, err, text)
	}
}

func TestAPolicysMistakeHasLineAndField(t *testing.T) {
	for _, tc := range []struct{ text, old, new, want string }{
		{networkPolicy, "5432", "70000", "f:10: spec.ingress[0].ports[0].port: Invalid value: 70000"},
		{networkPolicy, "5432", "0443", "f:10: spec.ingress[0].ports[0].port: YAML reads 0443 as an octal number"},
		{clusterPolicy, "priority: 0", "priority: 010", "f:6: spec.priority: YAML reads 010"},
		{networkPolicy, "0/24", "1/24", "f:8: spec.ingress[0].from[0].ipBlock.cidr:"},
		{networkPolicy, "- from", "- form", "f:8: spec.ingress[0].form: no such field"},
		{networkPolicy, "{app: db}", "{app: 'db-*'}", "f:5: spec.podSelector.matchLabels:"},
		{networkPolicy, "{name: db}", "{name: a/b}", "f:3: metadata.name:"},
		{networkPolicy, "io/v1", "io/v2", "f:1: apiVersion:"},
		{networkPolicy, "NetworkPolicy", "Networkpolicy", "f:2: kind:"},
		{networkPolicy, "5432\n", "5432\n---\n" + networkPolicy, `f:12: policy "default/db" is already defined at f:1`},
		{clusterPolicy, "  priority: 0\n", "", "f:5: spec.priority: Required"},
		{clusterPolicy, "{podSelector", "{namespaceSelector", "f:11: spec.egress[0].to[0].pods.podSelector: Required"},
		{clusterPolicy, "pods: {podSelector: {}}", "domainNames: [example.com]", "f:11: spec.egress[0].to[0].domainNames:"},
		{clusterPolicy, "{name: db}", "{name: db, namespace: x}", "f:3: metadata.namespace:"},
		{namespace, "shop", "Shop", "f:3: metadata.name:"},
	} {
		if _, err := read(strings.Replace(tc.text, tc.old, tc.new, 1)); err == nil || !strings.Contains(err.Error(), tc.want) {
			t.Errorf("with %q: got %v, want %q", tc.new, err, tc.want)
		}
	}
}

func TestPoliciesWithoutEffectAreNoted(t *testing.T) {
	for want, text := range map[string]string{
		"spec.ingress: has no effect": networkPolicy + "  policyTypes: [Egress]\n",
		`"db" is skipped`:             strings.Replace(networkPolicy, "networking.k8s.io/v1", "projectcalico.org/v3", 1),
	} {
		if s, err := read(text + "---\n" + namespace); err != nil || len(s.Notes) != 1 || !strings.Contains(s.Notes[0], want) {
			t.Errorf("got %+v, %v; want a note with %q", s, err, want)
		}
	}
}

func TestWhatAPolicyLeavesBlankIsNoted(t *testing.T) {
	for more, want := range map[string]string{
		"status: {}\n":   "",
		"    - {}\n":     "",
		"    -\n":        "spec.ingress[1]: a rule with nothing in it allows everything",
		"    - from:\n":  "spec.ingress[1].from: has nothing in it",
		"    - ports:\n": "spec.ingress[1].ports: has nothing in it",
		"    - from: [{namespaceSelector: , podSelector: {}}]\n": "spec.ingress[1].from[0].namespaceSelector: has no value",
	} {
		set, err := read(networkPolicy + more)
		if err != nil {
			t.Errorf("with %q: %v", more, err)
		} else if notes := strings.Join(set.Notes, "\n"); !strings.Contains(notes, want) || want == "" && notes != "" {
			t.Errorf("with %q: got the notes %q, want %q", more, notes, want)
		}
	}
}
