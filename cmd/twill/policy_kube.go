package main

import (
	"errors"
	"net/url"

	"github.com/spf13/cobra"

	"twill/internal/diagnose"
	"twill/internal/node/localapi"
	"twill/internal/policy"
	"twill/internal/policy/review"
)

// orOnKubernetes gives a command that reads etcd another way to run, on a node of Kubernetes.
func orOnKubernetes(cmd *cobra.Command, output *outputFlag, run func(*cobra.Command, []string, *outputFlag) error) *cobra.Command {
	fromStore := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		switch {
		case !onKubernetes(cmd):
			return fromStore(cmd, args)
		case output.format == formatYAML:
			return errors.New("this node's cluster keeps its policies in Kubernetes; use kubectl get -o yaml")
		}
		return run(cmd, args, output)
	}
	return cmd
}

func onKubernetes(cmd *cobra.Command) bool {
	if namesStore(cmd) {
		return false
	}
	node, err := describeNode(cmd, runDir(cmd), diagnose.Query{})
	return err == nil && node.Kubernetes
}

func askForPolicies(cmd *cobra.Command) ([]review.Summary, error) {
	listed, err := askDaemon[[]review.Summary](cmd, runDir(cmd), localapi.PathPolicies)
	if len(listed) > 0 && len(listed[0].UnenforcedOn) > 0 {
		warnf(cmd, "this node enforces nothing: it uses the userspace engine")
	}
	return listed, err
}

func listKubernetesPolicies(cmd *cobra.Command, _ []string, output *outputFlag) error {
	listed, err := askForPolicies(cmd)
	if err != nil {
		return err
	}
	return show(cmd, output, listed, func(p *page) { p.policies(listed, nil) })
}

func showKubernetesPolicy(cmd *cobra.Command, args []string, output *outputFlag) error {
	listed, err := askForPolicies(cmd)
	if err != nil {
		return err
	}
	exists := map[policy.ID]bool{}
	for _, s := range listed {
		exists[s.ID()] = true
	}
	id, err := resolvePolicy(args[0], func(id policy.ID) bool { return exists[id] })
	if err != nil {
		return err
	}
	query := url.Values{"namespace": {id.Namespace}, "name": {id.Name}}
	shown, err := askDaemon[review.Detail](cmd, runDir(cmd), localapi.PathPolicy+"?"+query.Encode())
	if err != nil {
		return err
	}
	return show(cmd, output, shown, func(p *page) { p.policy(shown) })
}
