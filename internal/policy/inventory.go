package policy

import "twill/internal/reconcile/publish"

// Policies is where a source publishes the policies.
type Policies = publish.MapVar[ID, *Policy]

// An Inventory is where a source publishes all that policies select among. Each map becomes complete with its first
// listing, also if the source has no such objects.
type Inventory struct {
	// Pods may hold the node's own too. Without Kubernetes, the key is any that is unique, since names are not.
	Pods publish.MapVar[ID, *Pod]
	// Namespaces holds the labels of each, by its name. NameLabel need not be among them.
	Namespaces publish.MapVar[string, Labels]
	Nodes      publish.MapVar[string, *Node]
}
