package main

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/pflag"
)

// TestMain keeps the commands from finding a daemon or a credential of the machine's own.
func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "twill-test-")
	for _, name := range []string{"TWILL_RUN_DIR", "TWILL_STATE_DIR", "TWILL_CNI_DATA_DIR"} {
		err = errors.Join(err, os.Setenv(name, dir))
	}
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(dir)
	m.Run()
}

// daemonSettings parses a command line of the daemon, and returns the value of each flag that is set.
func daemonSettings(t *testing.T, file string, args ...string) (map[string]string, error) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "twill.yaml")
	if err := os.WriteFile(path, []byte(file), 0o600); err != nil {
		t.Fatal(err)
	}
	root, out := newRoot(), new(bytes.Buffer)
	root.SetErr(out)
	// --version ends the command once all sources are read.
	if execute(t.Context(), root, append([]string{"daemon", "--version", "--config", path}, args...)) != 0 {
		return nil, errors.New(out.String())
	}
	cmd, _, _ := root.Find([]string{"daemon"})
	values := map[string]string{}
	cmd.Flags().VisitAll(func(f *pflag.Flag) { values[f.Name] = f.Value.String() })
	return values, nil
}

func TestSourcesOfSettings(t *testing.T) {
	for name, value := range map[string]string{"TWILL_ZONE": "twill", "TWILL_NODE_NAME": "twill", "FLANNELD_NODE_NAME": "flanneld", "FLANNELD_ETCD_PREFIX": "flanneld"} {
		t.Setenv(name, value)
	}
	file := "\ufeffzone: file\r\netcd-prefix: file\r\nservices: ipvs\r\netcd-endpoints:\r\n  - http://a:1\r\n  - http://b:2\r\n"
	got, err := daemonSettings(t, file, "-zone", "-ip-masq", "-iptables-forward-rules=false", "-v", "2", "-public-ip=192.0.2.1")
	if err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]string{
		"zone": "-ip-masq", "ip-masq": "false", "node-name": "twill", "etcd-prefix": "flanneld", "services": "ipvs",
		"etcd-endpoints": "[http://a:1,http://b:2]", "iptables-forward-rules": "false", "public-ip": "192.0.2.1",
	} {
		if got[name] != want {
			t.Errorf("--%s is %q, want %q", name, got[name], want)
		}
	}
}

func TestBadConfigFile(t *testing.T) {
	for file, want := range map[string]string{
		"ip-masq: true\nipmasq: true\n": `twill.yaml:2: "ipmasq": no such setting`,
		"services: iptables\n":          `twill.yaml:1: "services": use one of`,
		"zone: a\nzone: b\n":            "given twice",
		"zone: {a: b}\n":                "want a value",
		"zone:\n":                       "want a value",
		"- zone\n":                      "want one document",
	} {
		if _, err := daemonSettings(t, file); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("with %q: %v, want %q", file, err, want)
		}
	}
}

func TestWrongUsageExitsWithTwo(t *testing.T) {
	for _, line := range []string{
		"frobnicate", "service frobnicate", "status extra", "status -o xml", "run", "run -p 80 -- true", "demo --backend ipsec",
		"daemon --mark-mask 0x4000", "daemon --public-ip ::1", "daemon --cni-chain bandwidth", "daemon --etcd-endpoints nowhere",
		"daemon --subnet-lease-renew-margin 0", "apply --etcd-prefix /x", "network set --etcd-prefix /x",
	} {
		root, out := newRoot(), new(bytes.Buffer)
		root.SetErr(out)
		if status := execute(t.Context(), root, strings.Fields(line)); status != statusUsage {
			t.Errorf("twill %s: status %d, want %d: %s", line, status, statusUsage, out)
		}
	}
}

func TestTextStaysText(t *testing.T) {
	var out bytes.Buffer
	if err := printTable(&out, [][]string{{"a\x1b[2J\nb", "é"}}); err != nil || out.String() != `"a\x1b[2J\nb"  é`+"\n" {
		t.Errorf("got %q, %v", out.String(), err)
	}
}

func FuzzHostPort(f *testing.F) {
	f.Add("[fd00::1]:8080:80/udp")
	f.Add("8080:80")
	f.Fuzz(func(t *testing.T, text string) {
		if p, err := parseHostPort(text); err == nil && (p.Port == 0 || p.PodPort == 0) {
			t.Fatalf("accepted %+v", p)
		}
	})
}
