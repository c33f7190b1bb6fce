package plugin

import (
	"encoding/json"
	"fmt"
	"slices"
	"testing"

	"twill/internal/node/pods"
)

func FuzzRequest(f *testing.F) {
	f.Add(`{"runtimeConfig":{"ips":["10.0.0.2/24"],"portMappings":[{"hostPort":80,"containerPort":8080,"protocol":"UDP","hostIP":"::"}]}}`, "MAC=02:00:00:00:00:01;IP=fd00::2")
	f.Add(`{"cniVersion":"1.0.0","args":{"cni":{"labels":[{"key":"a","value":"b"}]}},"prevResult":{"ips":[]}}`, "K8S_POD_NAME=a;;=")
	f.Fuzz(func(t *testing.T, text, args string) {
		c, err := parseConfig([]byte(text))
		if err != nil {
			return
		}
		r, err := c.request(pods.Attachment{}, args)
		for _, p := range r.hostPorts {
			if err == nil && (p.Port == 0 || p.PodPort == 0) {
				t.Fatalf("accepted the host port %+v", p)
			}
		}
		if err == nil && r.mac != nil && len(r.mac) != 6 {
			t.Fatalf("accepted the MAC %s", r.mac)
		}
	})
}

func TestWhatRuntimesPass(t *testing.T) {
	for args, want := range map[string]string{
		"K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web-1":                     "shop/web-1 map[]",
		"IgnoreUnknown=1;K8S_POD_NAMESPACE=web-1;K8S_POD_NAME=web-1":    "web-1 map[]",
		"NERDCTL_CNI_DHCP_HOSTNAME=web-1":                               "web-1 map[]",
		"NOMAD_JOB_ID=shop;NOMAD_GROUP_NAME=web;TWILL_LABELS=a=b,c=d=e": "shop.web map[a:b c:d=e nomad.group:web nomad.job:shop]",
	} {
		if r, err := new(config).request(pods.Attachment{}, args); fmt.Sprint(r.name, " ", r.labels) != want {
			t.Errorf("%s: got %+v, %v; want %s", args, r, err, want)
		}
	}
}

func FuzzNetavarkCall(f *testing.F) {
	f.Add(`{"port_mappings":[{"host_port":65535,"container_port":80,"protocol":"tcp,udp","range":2}],"network_options":{"static_ips":["::1"]}}`)
	f.Fuzz(func(t *testing.T, text string) {
		var call netavarkCall
		if json.Unmarshal([]byte(text), &call) != nil {
			return
		}
		c, args := call.cni("")
		r, err := c.request(pods.Attachment{}, args.Args)
		if err == nil && slices.ContainsFunc(r.hostPorts, func(p pods.HostPort) bool { return p.Port == 0 || p.PodPort == 0 }) {
			t.Fatalf("accepted %+v", r)
		}
	})
}
