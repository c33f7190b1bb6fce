package migrate

import (
	"fmt"
	"testing"
)

func TestProxyConfigBecomesSettings(t *testing.T) {
	const kind = "kind: KubeProxyConfiguration\n"
	const kubeadm = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\n"
	for text, want := range map[string]string{
		kind: "map[nodeport-loopback:true services:nftables]",
		kind + "mode: ipvs\nipvs: {scheduler: lc}\nmetricsBindAddress: 0.0.0.0":                                           "map[default-scheduler:lc metrics-bind-address:0.0.0.0:10249 services:ipvs]",
		kind + "nodePortAddresses: [192.0.2.0/24]\nconntrack: {maxPerCore: 0}":                                            "map[conntrack-max-per-core:0 nodeport-addresses:192.0.2.0/24 services:nftables]",
		kind + "mode: nftables\nconntrack: {min: 2097152, udpTimeout: 120s, udpStreamTimeout: 0s}":                        "map[conntrack-min:2097152 conntrack-udp-timeout:2m0s services:nftables]",
		kind + "mode: nftables\nconntrack: {min: 5, maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: null}": "map[conntrack-max-per-core:0 conntrack-tcp-timeout-established:0s services:nftables]",
		kubeadm + "---\n" + kind + "mode: nftables\n---\nkind: KubeletConfiguration\nmode: [1]":                           "map[services:nftables]",
		kubeadm:                    "map[nodeport-loopback:true services:nftables]",
		kind + "---\n" + kind:      "",
		kind + "mode: kernelspace": "", "kind: Pod": "", "[": "",
	} {
		r, got := NewReport(), ""
		if r.ReadProxyConfig([]byte(text)) == nil {
			got = fmt.Sprint(r.Settings)
		}
		if got != want {
			t.Errorf("%q gives %q, want %q", text, got, want)
		}
	}
}

func FuzzProxyConfig(f *testing.F) {
	f.Add("kind: KubeProxyConfiguration\nmode: ipvs\nnodePortAddresses: [primary, 127.0.0.0/8]\nhealthzBindAddress: '[::]:1'")
	f.Fuzz(func(t *testing.T, text string) {
		if r := NewReport(); r.ReadProxyConfig([]byte(text)) == nil && r.Settings["services"] == "" {
			t.Fatal("accepted, with no engine")
		}
	})
}
