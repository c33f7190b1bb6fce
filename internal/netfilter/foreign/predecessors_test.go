package foreign

import (
	"slices"
	"testing"
)

func TestAChainThatAnotherLeadsToStays(t *testing.T) {
	targets := map[string][]string{"INPUT": {"KUBE-SERVICES"}, "THEIRS": {"KUBE-FORWARD"}, "KUBE-FORWARD": {"KUBE-MARK-MASQ"}}
	chains := []string{"INPUT", "THEIRS", "KUBE-SERVICES", "KUBE-FORWARD", "KUBE-MARK-MASQ", "KUBE-FIREWALL"}
	going, err := condemn(chains, Predecessors{KubeProxy: true}.doomed(), func(chain string) ([]string, error) { return targets[chain], nil })
	if got := slices.DeleteFunc(chains, func(c string) bool { return !going[c] }); err != nil || !slices.Equal(got, []string{"KUBE-SERVICES"}) {
		t.Errorf("%v go, %v", got, err)
	}
}
