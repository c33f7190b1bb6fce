package setup

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"twill/internal/linux/kernel"
	"twill/internal/node/layout"
	"twill/internal/node/statefile"
	"twill/manifests"
)

// A Unit is one of twill's systemd units.
type Unit string

// The units. The store has its own, so that restarting the daemon costs the cluster no member.
const (
	DaemonUnit Unit = "twill.service"
	ServerUnit Unit = "twill-server.service"
)

// unitHeader marks a unit that twill wrote, and so may rewrite and remove.
const unitHeader = "# Written by twill, which replaces it. To change it, use: systemctl edit %s\n"

// HasSystemd reports whether systemd runs the machine.
func HasSystemd() bool { return statefile.Exists("/run/systemd/system") }

func systemctl(args ...string) error {
	_, err := kernel.RunProgram("systemctl", args...)
	return err
}

func (u Unit) path() string { return filepath.Join("/etc/systemd/system", string(u)) }

func (u Unit) isOurs() bool {
	text, _ := os.ReadFile(u.path()) // A file that is missing is not.
	return bytes.HasPrefix(text, fmt.Appendf(nil, unitHeader, u))
}

// isInstalled reports whether a package, `make install` or the operator has provided the unit.
func (u Unit) isInstalled() bool {
	for _, dir := range []string{"/usr/local/lib", "/usr/lib", "/lib"} {
		if statefile.Exists(filepath.Join(dir, "systemd/system", string(u))) {
			return true
		}
	}
	return statefile.Exists(u.path()) && !u.isOurs()
}

// Active reports whether the unit runs or is starting.
func (u Unit) Active() bool {
	if !HasSystemd() {
		return false
	}
	state, _ := kernel.RunProgram("systemctl", "is-active", string(u)) // It fails for all but one state.
	return bytes.HasPrefix(state, []byte("activ"))
}

// Start has the unit run now and at each boot. With afresh, one that runs is restarted. It does not
// wait for the daemon, whose start lasts for as long as anything keeps pods from starting.
func (u Unit) Start(afresh bool) error {
	if !u.isInstalled() {
		program, err := os.Executable()
		if err != nil {
			return err
		}
		text, err := u.render(program)
		if err == nil {
			_, err = statefile.Write(u.path(), text, 0o644)
		}
		if err != nil {
			return err
		}
	}
	start := []string{map[bool]string{false: "start", true: "restart"}[afresh], string(u)}
	if u == DaemonUnit {
		start = append(start, "--no-block")
	}
	for _, args := range [][]string{{"daemon-reload"}, {"enable", "--quiet", string(u)}, start} {
		if err := systemctl(args...); err != nil {
			return err
		}
	}
	return nil
}

// render returns the unit for a program that no package installed.
func (u Unit) render(program string) ([]byte, error) {
	for _, hidden := range []string{"/home/", "/root/", "/tmp/", "/var/tmp/", "/run/"} {
		if strings.HasPrefix(program, hidden) {
			return nil, fmt.Errorf("a unit cannot run a program in %s; copy twill and %s to /usr/local/bin, and run it from there", hidden, layout.CNIPlugin)
		}
	}
	if strings.ContainsFunc(program, func(r rune) bool { return r < ' ' || strings.ContainsRune(`"'\$`+"\x7f", r) }) {
		return nil, fmt.Errorf("systemd cannot run %q; move it to a path without quotes or control characters", program)
	}
	text, err := manifests.Files.ReadFile(string(u))
	quoted := `"` + strings.ReplaceAll(program, "%", "%%") + `"`
	return append(fmt.Appendf(nil, unitHeader, u), bytes.ReplaceAll(text, []byte("/usr/bin/twill"), []byte(quoted))...), err
}

// CheckVisible refuses a path in a folder that the units hide from their programs.
func CheckVisible(path string) error {
	for _, hidden := range []string{"/home/", "/root/", "/run/user/", "/tmp/", "/var/tmp/"} {
		if strings.HasPrefix(path, hidden) {
			return fmt.Errorf("twill's systemd unit cannot see %s; move %s to a folder such as /etc/twill", hidden, path)
		}
	}
	return nil
}

// CheckUnits finds what would keep Start from working.
func CheckUnits() error {
	if !HasSystemd() {
		return errors.New("systemd does not run this machine; pass --foreground, and keep that command running")
	}
	program, err := os.Executable()
	if err == nil && !DaemonUnit.isInstalled() {
		_, err = DaemonUnit.render(program)
	}
	return err
}

// Stop ends the unit, if it runs, until the next boot.
func (u Unit) Stop() error {
	if !u.Active() {
		return nil
	}
	return systemctl("stop", string(u))
}

// Resume undoes Stop.
func (u Unit) Resume() error { return systemctl("start", "--no-block", string(u)) }

// Remove ends the unit for good.
func (u Unit) Remove() error {
	if !HasSystemd() || !u.isInstalled() && !u.isOurs() {
		return nil
	}
	if err := systemctl("disable", "--quiet", "--now", string(u)); err != nil || !u.isOurs() {
		return err
	}
	return errors.Join(statefile.Remove(u.path()), systemctl("daemon-reload"))
}
