package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os/exec"
	"strings"

	"github.com/spf13/cobra"

	"twill/internal/linux/child"
	"twill/internal/node/layout"
	"twill/internal/node/podrun"
	"twill/internal/node/pods"
	"twill/internal/servicefile"
)

func newRunCommand() *cobra.Command {
	var (
		spec  podrun.Spec
		paths layout.Paths
	)
	cmd := &cobra.Command{
		Use:   "run [--name NAME] -- COMMAND [ARG]...",
		Short: "Run a process as a pod",
		Long: "Run a process in a network namespace of its own, wired by the CNI plugin as any pod is. It shares all else\n" +
			"with the node, but resolves the services' names. TWILL_POD_IP holds its first address. " +
			"The pod ends with the process, whose exit status is passed on.\n\n" +
			"On SIGTERM, a pod that a service selects first leaves that service, and the process gets the signal a second later.",
		Example: "  twill run --name web -p 8080:80 -- python3 -m http.server 80",
		Args:    cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if strings.ContainsAny(spec.Name, ";=") {
				return usagef("--name may not hold ; or =, which CNI cannot pass on")
			}
			process := exec.Command(args[0], args[1:]...)
			if process.Err != nil {
				return process.Err
			}
			pod, err := podrun.Start(cmd.Context(), paths, spec)
			if err != nil {
				return err
			}
			cmd.PrintErrf("twill: the pod has %s\n", joined(pod.Addrs))
			process.Env = append(process.Environ(), "TWILL_POD_IP="+pod.Addrs[0].String())
			var status int
			err = pod.Do(func() (err error) {
				// A process that is told to stop may still have names to resolve.
				running, ended := context.WithCancel(context.WithoutCancel(cmd.Context()))
				defer ended()
				if err := podrun.UseResolver(running, paths); err != nil {
					cmd.PrintErrln("twill:", err)
				}
				status, err = child.RunGently(process, func(ctx context.Context) { withdraw(ctx, cmd, paths, pod.Addrs[0]) })
				return err
			})
			if err = errors.Join(err, pod.Stop(context.WithoutCancel(cmd.Context()))); err != nil || status == 0 {
				return err
			}
			return exitStatus(status)
		},
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false)
	flags.StringVar(&spec.Name, "name", "", "the pod's `name`")
	flags.StringToStringVar(&spec.Labels, "label", nil, "`KEY=VALUE` for services' selectors to match; may be repeated")
	flags.Var(listOf(&spec.Addrs, "ip", parseAddr), "ip", "address to ask for, in this node's subnet")
	flags.VarP(listOf(&spec.HostPorts, "port", parseHostPort), "publish", "p", "[HOST-IP:]HOST-PORT:POD-PORT[/PROTOCOL] to forward from the node; may be repeated")
	addPathFlags(flags, &paths)
	return cmd
}

func parseHostPort(text string) (port pods.HostPort, err error) {
	ports := text
	if parts := strings.Split(text, ":"); len(parts) > 2 {
		ports = strings.Join(parts[len(parts)-2:], ":")
		port.HostIP, err = netip.ParseAddr(strings.Trim(strings.Join(parts[:len(parts)-2], ":"), "[]"))
	}
	p, failure := servicefile.ParsePort(ports)
	if err != nil || failure != nil || p.TargetPort == 0 {
		return port, fmt.Errorf("%q is not [HOST-IP:]HOST-PORT:POD-PORT[/PROTOCOL], such as 8080:80", text)
	}
	port.Protocol, port.Port, port.PodPort = p.Protocol, p.Port, p.TargetPort
	return port, nil
}
