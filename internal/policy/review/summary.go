package review

import "twill/internal/policy"

// A Summary is a policy, with what it means at the moment.
type Summary struct {
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name"`
	Tier      string `json:"tier"`
	// Priority is missing for a NetworkPolicy.
	Priority *int32 `json:"priority,omitempty"`
	Subject  string `json:"subject"`
	// Isolates holds the directions in which the pods that it picks allow only what some policy admits.
	Isolates []string `json:"isolates"`
	PodCount int      `json:"podCount"`
	// UnenforcedOn names the nodes that enforce nothing.
	UnenforcedOn []string `json:"unenforcedOn"`
}

// ID returns the policy's.
func (s Summary) ID() policy.ID { return policy.ID{Namespace: s.Namespace, Name: s.Name} }

// A Detail also has the pods that the policy picks, and those that its rules match.
type Detail struct {
	Summary
	Pods  []Pod  `json:"pods"`
	Rules []Rule `json:"rules"`
}

// Summary describes a policy in a line.
func (c *Cluster) Summary(p *policy.Policy, unenforcedOn []string) Summary {
	s := Summary{
		Namespace:    p.Namespace,
		Name:         p.Name,
		Tier:         p.Tier.String(),
		Subject:      Describe(p.Subject),
		Isolates:     []string{},
		PodCount:     len(c.Picks(p)),
		UnenforcedOn: append([]string{}, unenforcedOn...),
	}
	if p.Tier != policy.Namespaced {
		s.Priority = &p.Priority
	}
	for _, way := range policy.Directions {
		if p.Isolates[way] {
			s.Isolates = append(s.Isolates, way.String())
		}
	}
	return s
}

// Detail describes a policy in full.
func (c *Cluster) Detail(p *policy.Policy, unenforcedOn []string) Detail {
	return Detail{Summary: c.Summary(p, unenforcedOn), Pods: c.Picks(p), Rules: c.Rules(p)}
}
