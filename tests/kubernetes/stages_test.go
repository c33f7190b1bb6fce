package kubernetes

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/provision/migrate"
)

// The test runs the first step that the check prints, until none is left. No kubelet starts the DaemonSets' pods.
func TestTheCheckFollowsItsOwnSteps(t *testing.T) {
	labtest.NeedEngine(t, "nftables")
	t.Parallel()
	b := labtest.EmptyKube(t, lab.Options{})
	n := b.Machine(t)
	install := func(name string) {
		b.Kube.Apply(t, strings.Replace(predecessor(name, "true"), "privileged: true", "", 1))
	}
	install("kube-flannel")
	install("kube-proxy")
	run := func(script string) string {
		t.Helper()
		cmd := exec.Command("sh", "-ec", script)
		path := strings.Join([]string{labtest.Bin(), filepath.Dir(labtest.KubeProgram(t, "kubectl")), os.Getenv("PATH")}, ":")
		cmd.Dir, cmd.Env = "../..", []string{"PATH=" + path, "HOME=" + t.TempDir(), "KUBECONFIG=" + b.Kube.Kubeconfig("admin")}
		out, err := b.Router.Run(cmd)
		if err != nil {
			t.Fatalf("%s: %v: %s", script, err, out)
		}
		return out
	}
	check := func(want migrate.Stage) []migrate.Step {
		t.Helper()
		var plan migrate.Report
		labtest.Check(t, json.Unmarshal([]byte(run("twill migrate --check -o json")), &plan))
		if plan.Stage != want {
			t.Fatalf("the stage is %s, want %s", plan.Stage, want)
		}
		return plan.Steps
	}
	follow := func(step migrate.Step, want string) {
		t.Helper()
		script := strings.ReplaceAll(strings.Join(step.Commands, "\n"), "NODE", n.Name)
		labtest.Contains(t, script, want)
		run(script)
	}
	follow(check(migrate.NotStarted)[0], "twill=off")
	follow(check(migrate.NotStarted)[0], "patch daemonset kube-proxy")
	follow(check(migrate.NotStarted)[0], "kubectl apply")
	follow(check(migrate.UnderWay)[0], "twill=on")
	labtest.Start(t, n)
	b.Kube.Shows(t, "/api/v1/nodes/"+n.Name, "TwillIsUp")
	steps := check(migrate.AllMoved)
	labtest.Contains(t, steps[0].Commands[0], "twill=back")
	labtest.Contains(t, steps[1].Text, "ends the way back")
	follow(steps[1], "delete daemonset kube-flannel")
	if steps := check(migrate.Finished); len(steps) > 0 {
		t.Errorf("a finished takeover has the steps %v", steps)
	}

	// Where twill is only the pod network, kube-proxy is not left over.
	install("kube-proxy")
	check(migrate.AllMoved)
	run(`kubectl -n kube-system patch configmap twill -p '{"data":{"twill.yaml":"services: off"}}'`)
	check(migrate.Finished)

	// A reset with no credentials prints what removes the Node's condition.
	labtest.Check(t, n.Stop())
	_, command, _ := strings.Cut(labtest.Twill(t, n, "reset"), "run:\n")
	command, _, _ = strings.Cut(command, "\n")
	if node := run(command + "; kubectl get nodes -o json"); strings.Contains(node, "TwillIsUp") {
		t.Errorf("after %s, the Node is:\n%s", command, node)
	}
}
