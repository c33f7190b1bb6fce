package main

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"twill/daemon"
	"twill/internal/diagnose"
	"twill/internal/diagnose/trace"
	"twill/internal/node/layout"
)

func describeNode(cmd *cobra.Command, paths layout.Paths, q diagnose.Query) (*diagnose.Node, error) {
	ctx, cancel := daemonContext(cmd, paths)
	defer cancel()
	return daemon.Describe(ctx, paths, q)
}

func needRoot(cmd *cobra.Command) error {
	if os.Geteuid() != 0 {
		return errors.New("only root may read the kernel's rules; run: sudo " + cmd.CommandPath())
	}
	return nil
}

func newTraceCommand() *cobra.Command {
	var (
		paths    layout.Paths
		request  trace.Request
		probe    bool
		patience time.Duration
	)
	cmd := &cobra.Command{
		Use:   "trace FROM TO[:PORT][/PROTOCOL]",
		Short: "Show where a connection's packets go, hop by hop",
		Long: "Show where a connection's first packet and its answer go. On this node each hop is read from the\n" +
			"kernel; on others it is what twill expects. The exit status is 1 if the path ends early.\n\n" +
			"FROM and TO each name a pod, a service, a node or an address. Where a name has several meanings,\n" +
			"write pod/NAME, service/NAME or node/NAME. The port is by default a service's first, or else 80.",
		Example: "  twill trace client web\n  twill trace --probe client 10.96.0.10:53/udp\n  twill trace 198.51.100.7 node-1:30080",
		Args:    cobra.ExactArgs(2),
	}
	flags := cmd.Flags()
	flags.BoolVar(&probe, "probe", false, "also make a real connection, and follow the endpoint that it gets")
	flags.DurationVar(&patience, "timeout", 2*time.Second, "how long that connection may take")
	flags.BoolVarP(&request.IPv6, "ipv6", "6", false, "use IPv6 where both ends have both families")
	addRunDirFlag(flags, &paths)
	output := addOutputFlag(flags)
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if request.To, err = trace.ParseDestination(args[1]); err != nil {
			return usageError{err}
		} else if patience <= 0 {
			return usagef("--timeout must be above zero")
		}
		if request.From = args[0]; probe {
			request.Probe = patience
		}
		path, err := follow(cmd, paths, request)
		if err == nil {
			err = show(cmd, output, path, func(p *page) { p.trace(path) })
		}
		if err == nil && !path.Complete {
			return exitStatus(statusFailure)
		}
		return err
	}
	return cmd
}

func follow(cmd *cobra.Command, paths layout.Paths, request trace.Request) (*trace.Trace, error) {
	if err := needRoot(cmd); err != nil {
		return nil, err
	}
	node, err := describeNode(cmd, paths, request.Query())
	if err != nil {
		return nil, err
	}
	tracer, err := trace.New(node)
	if err != nil {
		return nil, err
	}
	defer tracer.Close()
	return tracer.Trace(cmd.Context(), request)
}

// hopIndent is where a hop's text starts, after its state.
const hopIndent = 12

func (p *page) trace(t *trace.Trace) {
	p.say("", fmt.Sprintf("From %s to %s, over %s.", t.From, t.To, strings.ToUpper(t.Protocol.String())))
	for _, part := range []struct {
		title string
		hops  []trace.Hop
	}{{"There", t.There}, {"Back", t.Back}} {
		var last trace.Hop
		for _, h := range part.hops {
			if h.Node != last.Node {
				p.WriteString("\n")
				p.say("", part.title+", "+map[bool]string{false: "on "}[h.Kind == trace.Outside]+h.Node)
			}
			p.hop(h, last)
			last = h
		}
	}
	if t.Unread != "" {
		p.WriteString("\n")
		p.say("", "Some firewall rules could not be read, and are left out of account: "+t.Unread+".")
	}
	if probe := t.Probe; probe != nil {
		text := fmt.Sprintf("The probe was %s", probe.Outcome)
		if probe.Error != "" {
			text = "The probe got no answer"
		} else {
			text += " in " + milliseconds(probe.RTTSeconds)
		}
		if probe.Endpoint.IsValid() {
			text += ", and was given the endpoint " + probe.Endpoint.String()
		}
		p.WriteString("\n")
		p.say("", text+".")
	}
	if h := t.Fault(); h != nil {
		p.WriteString("\n")
		p.finding("", h.Fault)
	}
}

func milliseconds(seconds float64) string { return fmt.Sprintf("%.2f ms", seconds*1000) }

// hop shows the packet only where it is not as at the last.
func (p *page) hop(h, last trace.Hop) {
	state, summary, indent := string(h.State), h.Summary, spaces(hopIndent)
	if h.Fault != nil {
		state = strings.ToUpper(state)
	}
	if h.MTU > 0 && h.Kind != trace.Veth {
		summary += fmt.Sprint(", MTU ", h.MTU)
	}
	p.say(fmt.Sprintf("  %-*s", hopIndent-2, state), summary)
	if c := h.Choice; c != nil {
		const most = 8
		var texts []string
		for _, t := range c.Candidates[:min(len(c.Candidates), most)] {
			texts = append(texts, strings.TrimSuffix(fmt.Sprintf("%s (weight %d)", t.Addr, t.Weight), " (weight 1)"))
		}
		if more := len(c.Candidates) - most; more > 0 {
			texts = append(texts, fmt.Sprintf("and %d more", more))
		}
		p.say(indent, fmt.Sprintf("%s, scheduler %s, among %s", c.Owner, c.Scheduler, strings.Join(texts, ", ")))
	}
	for _, note := range h.Notes {
		p.say(indent, note)
	}
	if h.From != last.From || h.To != last.To {
		p.say(indent, fmt.Sprintf("packet %s > %s", trace.Show(h.From), trace.Show(h.To)))
	}
	if h.Outer != nil && last.Outer == nil {
		p.say(indent, fmt.Sprintf("in %s %s > %s", map[bool]string{true: "IP", false: "UDP"}[h.Outer.To.Port() == 0], h.Outer.From, trace.Show(h.Outer.To)))
	}
	if h.Command != "" {
		p.command(hopIndent, h.Command)
	}
}
