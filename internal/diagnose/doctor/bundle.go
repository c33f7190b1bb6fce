package doctor

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/diagnose"
	"twill/internal/linux/bridge"
	"twill/internal/linux/kernel"
	"twill/internal/node/localapi"
	"twill/internal/node/pods"
)

// bundledServices bounds the archive of a very large cluster.
const bundledServices = 5000

// Bundle writes a support archive. It is made of named parts alone, and none of them is a key, a token,
// the daemon's config or another program's CNI file, which is how it holds no secret.
func Bundle(ctx context.Context, w io.Writer, o Options, report *Report) error {
	zipped := gzip.NewWriter(w)
	archive := tar.NewWriter(zipped)
	var errs []error
	add := func(name string) func([]byte, error) {
		return func(content []byte, err error) {
			if err != nil {
				name, content = name+".error", fmt.Appendln(content, err)
			}
			errs = append(errs, archive.WriteHeader(&tar.Header{Name: "twill-bundle/" + name, Mode: 0o600, Size: int64(len(content)), ModTime: time.Now()}))
			_, err = archive.Write(content)
			errs = append(errs, err)
		}
	}
	ask := func(path string) ([]byte, error) {
		asking, cancel := context.WithTimeout(ctx, o.Timeout)
		defer cancel()
		return localapi.GetText(asking, o.Paths.Socket(), path)
	}
	add("doctor.json")(encoded(report, nil))
	add("status.json")(ask(localapi.PathStatus))
	add("peers.json")(ask(localapi.PathPeers))
	add("metrics.txt")(ask(localapi.PathMetrics))
	add("goroutines.txt")(ask(localapi.PathProfiles + "goroutine?debug=1"))
	add("daemon.log")(ask(localapi.PathLog))
	asking, cancel := context.WithTimeout(ctx, o.Timeout)
	defer cancel()
	add("intent.json")(encoded(o.Describe(asking, diagnose.Query{Exposed: true, Others: bundledServices})))
	add("pods.json")(encoded(pods.Running(o.Paths)))
	add("subnet.env")(os.ReadFile(o.Paths.SubnetFile))
	add("kernel/release.txt")([]byte(kernel.Release()+"\n"), nil)
	add("kernel/sysctls.txt")(sysctls(), nil)
	add("kernel/links.json")(encoded(kernel.Links()))
	add("kernel/addresses.json")(encoded(netlink.AddrList(nil, netlink.FAMILY_ALL)))
	add("kernel/routes.json")(encoded(netlink.RouteListFiltered(netlink.FAMILY_ALL, new(netlink.Route), netlink.RT_FILTER_TABLE)))
	add("kernel/rules.json")(encoded(netlink.RuleList(netlink.FAMILY_ALL)))
	add("kernel/neighbours.json")(encoded(netlink.NeighList(0, netlink.FAMILY_ALL)))
	add("kernel/forwarding.json")(encoded(netlink.NeighList(0, unix.AF_BRIDGE)))
	add("kernel/ipvs.txt")(os.ReadFile("/proc/thread-self/net/ip_vs"))
	add("kernel/nftables.txt")(kernel.RunProgram("nft", "-a", "list", "ruleset"))
	add("kernel/iptables-legacy.txt")(kernel.RunProgram("iptables-legacy-save"))
	return errors.Join(append(errs, archive.Close(), zipped.Close())...)
}

func encoded[T any](value T, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	return json.MarshalIndent(value, "", "  ")
}

// sysctls lists the settings that bear on forwarding. Others hold keys.
func sysctls() (text []byte) {
	ports, _ := bridge.Ports() // Without them, the list is only longer.
	ofPod := map[string]bool{}
	for _, port := range ports {
		ofPod[port.Attrs().Name] = true
	}
	for _, dir := range []string{"bridge", "netfilter", "ipv4/vs", "ipv4/conf", "ipv6/conf"} {
		_ = filepath.WalkDir("/proc/sys/net/"+dir, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && ofPod[entry.Name()] {
				return fs.SkipDir
			}
			// What is not a number, as a secret is not, is left out.
			name := kernel.Sysctl(strings.TrimPrefix(path, "/proc/sys/"))
			if value, err := name.Get(); err == nil {
				text = fmt.Appendln(text, name, "=", value)
			}
			return nil
		})
	}
	return text
}
