package ipvs

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/mdlayher/genetlink"
	"github.com/moby/ipvs"
	"github.com/sirupsen/logrus"

	"twill/internal/linux/kernel"
	"twill/svc"
)

// idleTimeout outlasts TCP keep-alive's two hours. The kernel's 15 minutes end idle connections
// without a word.
const idleTimeout = 24 * time.Hour

// api is the part of the kernel's IPVS that the engine uses. Each call is one netlink request.
type api interface {
	GetServices() ([]*ipvs.Service, error)
	GetService(*ipvs.Service) (*ipvs.Service, error)
	NewService(*ipvs.Service) error
	UpdateService(*ipvs.Service) error
	DelService(*ipvs.Service) error
	GetDestinations(*ipvs.Service) ([]*ipvs.Destination, error)
	NewDestination(*ipvs.Service, *ipvs.Destination) error
	UpdateDestination(*ipvs.Service, *ipvs.Destination) error
	DelDestination(*ipvs.Service, *ipvs.Destination) error
	GetConfig() (*ipvs.Config, error)
	SetConfig(*ipvs.Config) error
	Close()
}

// Probe says why the engine cannot run here, or returns nil.
func Probe() error {
	kernel, err := open()
	if err == nil {
		kernel.Close()
	}
	return err
}

func open() (api, error) {
	// Without IPVS in the kernel, the library's writes succeed and do nothing.
	if err := findFamily(); err != nil {
		if kernel.LoadModule("ip_vs") != nil || findFamily() != nil {
			return nil, errors.New("the kernel has no IPVS; on the host, run `modprobe ip_vs`, or use --services nftables")
		}
	}
	logrus.SetOutput(io.Discard) // The library warns there when it finds no modprobe.
	handle, err := ipvs.New("")
	if err != nil {
		return nil, fmt.Errorf("open IPVS: %w", err)
	}
	if _, err := handle.GetConfig(); err != nil {
		handle.Close()
		return nil, fmt.Errorf("use IPVS: %w; it needs the machine's real root, or use --services nftables", err)
	}
	return handle, nil
}

func findFamily() error {
	conn, err := genetlink.Dial(nil)
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = conn.GetFamily("IPVS")
	return err
}

// safeToName loads the schedulers that IPVS must not load itself: those that keep state for each
// namespace. See kernel.LoadModule.
func safeToName(s svc.Scheduler) bool {
	if s != svc.LocalityLeastConnection && s != svc.LocalityLeastConnectionReplicated {
		return true
	}
	_, err := kernel.Sysctl("net/ipv4/vs/" + s.String() + "_expiration").Get()
	return err == nil || kernel.LoadModule("ip_vs_"+s.String()) == nil
}

// ReusesPortsBadly reports a kernel on which a client that reuses a source port either waits a
// second or keeps reaching its old endpoint. No probe shows this, short of timing a connection.
func ReusesPortsBadly() bool { return !kernel.AtLeast(5, 9) }

// Sysctls returns those that the engine depends on.
func Sysctls() map[kernel.Sysctl]int {
	const prefix = "net/ipv4/vs/"
	reuse := 1
	if ReusesPortsBadly() {
		reuse = 0
	}
	return map[kernel.Sysctl]int{
		prefix + "conntrack":                 1, // Masquerading needs it.
		prefix + "expire_nodest_conn":        1, // Otherwise packets for a deleted destination vanish.
		prefix + "expire_quiescent_template": 1, // Otherwise affinity feeds a draining destination.
		prefix + "conn_reuse_mode":           reuse,
	}
}

// tune gives this namespace's IPVS its settings.
func (e *Engine) tune() error {
	for setting, value := range Sysctls() {
		if _, err := setting.Set(value); err != nil {
			return fmt.Errorf("set up IPVS: %w", err)
		}
	}
	timeouts, err := e.kernel.GetConfig()
	if err == nil && timeouts.TimeoutTCP < idleTimeout && !e.held[timeoutsName] {
		err = e.kernel.SetConfig(&ipvs.Config{TimeoutTCP: idleTimeout})
	}
	if err != nil {
		return fmt.Errorf("set IPVS's timeouts: %w", err)
	}
	return nil
}
