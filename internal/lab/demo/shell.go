package demo

import (
	"cmp"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"golang.org/x/term"

	"twill/internal/linux/child"
)

// shell gives the user a shell on the client's node, until they leave it.
func (d *demo) shell() error {
	node := d.client.Node
	d.say("\nThis shell is on %s, and the cluster ends with it. Try:\n  twill status\n  twill service show web\n  twill run -- nc %s %d\n",
		node.Name, d.service.Addr.Addr(), d.service.Addr.Port())
	shell := exec.Command(cmp.Or(os.Getenv("SHELL"), "/bin/sh"))
	shell.Env = append(append(os.Environ(), node.Environment()...), "PATH="+d.cluster.Bin+":"+os.Getenv("PATH"))
	if term.IsTerminal(syscall.Stdin) {
		// The terminal's process group is outside the sandbox, where job control cannot name it.
		shell.SysProcAttr = &syscall.SysProcAttr{Foreground: true, Ctty: syscall.Stdin}
		signal.Ignore(syscall.SIGTTOU)
	}
	return node.Do(func() error {
		_, err := child.Run(shell)
		return err
	})
}
