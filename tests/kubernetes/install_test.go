package kubernetes

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/labtest"
	"twill/internal/linux/kernel"
	"twill/svc"
)

const daemonPods = "app.kubernetes.io/name=twill"

func TestChartRendersTheManifests(t *testing.T) {
	helm, dir := labtest.KubeProgram(t, "helm"), t.TempDir()
	render := exec.Command("../../packaging/render", dir)
	render.Env = append(os.Environ(), "PATH="+filepath.Dir(helm)+":"+os.Getenv("PATH"))
	if out, err := render.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	for _, name := range []string{"twill.yaml", "twill-back.yaml", "twill-reset.yaml"} {
		if out, err := exec.Command("diff", manifestDir+name, filepath.Join(dir, name)).CombinedOutput(); err != nil {
			t.Errorf("%s is out of date; run make manifests:\n%s", name, out)
		}
	}
	out, err := exec.Command(helm, "template", manifestDir+"chart", "-f", manifestDir+"chart/values-k3s.yaml").Output()
	labtest.Check(t, err)
	labtest.Contains(t, string(out), "10.42.0.0/16", "/var/lib/rancher/k3s/agent/kubelet.kubeconfig")
}

func TestFreshCluster(t *testing.T) {
	c := newCluster(t)
	c.kubectl("apply -f " + manifestDir + "twill.yaml")
	c.await(daemonPods, "node1", "node2")
	c.kubectl("wait --for condition=Ready node --all --timeout 2m")
	paths := c.workload()
	// The API server answers plain text with an error of its own.
	labtest.Contains(t, c.kubectl(`exec deploy/client -- sh -c 'printf "GET / HTTP/1.0\r\n\r\n" | nc 10.96.0.1 443'`), "HTTP request to an HTTPS server")
	labtest.Contains(t, c.kubectl("-n kube-system exec daemonset/twill -- twill status"), "nftables")
	labtest.Contains(t, c.kubectl("-n kube-system exec daemonset/twill -- twill pods"), "web-")
	pod, node, _ := strings.Cut(c.kubectl("-n kube-system get pods -l "+daemonPods+" -o jsonpath='{.items[0].metadata.name} {.items[0].spec.nodeName}'"), " ")
	twill := func(args string) string { return c.kubectl("-n kube-system exec " + pod + " -- twill " + args) }
	labtest.Contains(t, twill("trace --probe --timeout 30s "+node+" web"), "DNAT, nftables", "probe was answered")
	labtest.Contains(t, twill("doctor --timeout 1m"), "Nothing is wrong", "1 of 1")
	labtest.Contains(t, twill("ports"), "node-port")
	labtest.Contains(t, twill("service show web"), "open from this node")
	if log := c.kubectl("-n kube-system logs --tail=-1 -l " + daemonPods); strings.Contains(log, "level=ERROR") || strings.Contains(log, "level=WARN") {
		t.Errorf("the log has a complaint:\n%s", log)
	}

	// The first two need no more than the manifest's privileges, and the chart adds what the third does.
	for _, step := range []struct{ set, want string }{
		{"Type=udp", `"backend": "udp"`},
		{"Type=wireguard", `"backend": "wireguard"`},
		{"Type=vxlan,network.Backend.FastPath=true", `"fastPath": "` + map[bool]string{true: "on", false: "off"}[kernel.AtLeast(6, 6)]},
	} {
		t.Log(step.set)
		objects, err := exec.Command(labtest.KubeProgram(t, "helm"), "template", "-n", "kube-system", manifestDir+"chart", "--set", "network.Backend."+step.set).Output()
		labtest.Check(t, err)
		c.apply(string(objects))
		c.kubectl("-n kube-system delete pods -l " + daemonPods)
		c.await(daemonPods, "node1", "node2")
		labtest.Contains(t, c.kubectl("-n kube-system exec daemonset/twill -- twill status -o json"), step.want)
		for _, p := range paths {
			labtest.Reach(t, p.from, p.to)
		}
	}

	t.Log("the way out")
	c.kubectl("delete deployments --all --cascade=foreground")
	c.kubectl("apply -f " + manifestDir + "twill-reset.yaml")
	c.kubectl("label nodes --all twill=reset")
	c.await(daemonPods+"-reset", "node1", "node2")
	labtest.AwaitServers(t, c.outside, lab.At(svc.TCP, c.nodes[0].Addrs[0], nodePort))
	left := c.sh(1, "nft list tables; ip -br link; ip rule; ip route show table all; find /etc/cni /opt/cni /var/lib/twill /run/flannel -type f")
	for _, trace := range []string{"twill", "cni0", "flannel", "10.244.", "10.96."} {
		if strings.Contains(left, trace) {
			t.Errorf("%q is left behind in:\n%s", trace, left)
		}
	}
}
