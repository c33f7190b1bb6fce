package takeover

import (
	"encoding/json"
	"testing"
)

func TestAnOlderRuntimesCacheGivesThePodsNamespace(t *testing.T) {
	const text = `{"containerId":"c","ifName":"eth0","result":{"interfaces":[{"name":"cni0"},{"name":"veth1"},{"name":"eth0","sandbox":"/run/netns/cni-1"}]}}`
	var c cached
	if err := json.Unmarshal([]byte(text), &c); err != nil {
		t.Fatal(err)
	}
	if got := c.record().Netns; got != "/run/netns/cni-1" {
		t.Errorf("the namespace is %q", got)
	}
}
