// Package document turns Kubernetes' NetworkPolicy and ClusterNetworkPolicy into the model's policies, with the API
// server's defaults and checks.
//
// Every document gives a policy, whatever is wrong with it. That policy fails closed: it allows nothing that the
// document might have been meant to deny.
package document

import (
	"maps"
	"net/netip"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"twill/internal/policy"
)

// A checker collects a document's mistakes. Each of its methods that returns a bool says whether the part that it read
// has a clear meaning, which a part with a mistake may still have.
type checker struct{ mistakes field.ErrorList }

func (c *checker) add(mistakes ...*field.Error) { c.mistakes = append(c.mistakes, mistakes...) }

// check adds a mistake for each complaint about a value, and reports whether there is none.
func (c *checker) check(at *field.Path, value any, complaints []string) bool {
	for _, complaint := range complaints {
		c.add(field.Invalid(at, value, complaint))
	}
	return len(complaints) == 0
}

var operators = map[metav1.LabelSelectorOperator]selection.Operator{
	metav1.LabelSelectorOpIn:           selection.In,
	metav1.LabelSelectorOpNotIn:        selection.NotIn,
	metav1.LabelSelectorOpExists:       selection.Exists,
	metav1.LabelSelectorOpDoesNotExist: selection.DoesNotExist,
}

// selector gives equal documents equal selectors, with their requirements in the same order.
func (c *checker) selector(at *field.Path, s *metav1.LabelSelector) (policy.Selector, bool) {
	if s == nil {
		return nil, true
	}
	mistakes := metavalidation.ValidateLabelSelector(s, metavalidation.LabelSelectorValidationOptions{}, at)
	var selector policy.Selector
	require := func(key string, operator selection.Operator, values ...string) {
		r, err := labels.NewRequirement(key, operator, slices.Sorted(slices.Values(values)))
		if err == nil {
			selector = append(selector, *r)
		} else if len(mistakes) == 0 {
			mistakes = append(mistakes, field.Invalid(at, key, err.Error()))
		}
	}
	for _, key := range slices.Sorted(maps.Keys(s.MatchLabels)) {
		require(key, selection.Equals, s.MatchLabels[key])
	}
	for _, e := range s.MatchExpressions {
		require(e.Key, operators[e.Operator], e.Values...)
	}
	if len(mistakes) > 0 {
		c.add(mistakes...)
		return nil, false
	}
	return selector, true
}

// prefix takes one with host bits for its network, as the older API servers that stored it did.
func (c *checker) prefix(at *field.Path, text string) (netip.Prefix, bool) {
	p, err := netip.ParsePrefix(text)
	if err != nil || p.Addr().Is4In6() {
		c.add(field.Invalid(at, text, "must be a CIDR, such as 10.9.8.0/24 or 2001:db8::/64"))
		return netip.Prefix{}, false
	}
	if p != p.Masked() {
		c.add(field.Invalid(at, text, "has bits beyond its prefix length, and so stands for "+p.Masked().String()))
	}
	return p.Masked(), true
}

func (c *checker) portNumber(at *field.Path, number int32) (uint16, bool) {
	return uint16(number), c.check(at, number, validation.IsValidPortNum(int(number)))
}
