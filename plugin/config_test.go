package plugin

import "testing"

func FuzzRequest(f *testing.F) {
	f.Add(`{"runtimeConfig":{"ips":["10.0.0.2/24"],"portMappings":[{"hostPort":80,"containerPort":8080,"protocol":"UDP","hostIP":"::"}]}}`, "MAC=02:00:00:00:00:01;IP=fd00::2")
	f.Add(`{"cniVersion":"1.0.0","args":{"cni":{"labels":[{"key":"a","value":"b"}]}},"prevResult":{"ips":[]}}`, "K8S_POD_NAME=a;;=")
	f.Fuzz(func(t *testing.T, text, args string) {
		c, err := parseConfig([]byte(text))
		if err != nil {
			return
		}
		r, err := c.request(args)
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
