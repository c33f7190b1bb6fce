package foreign

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"

	"twill/internal/linux/kernel"
)

// legacyComment marks our rules. It has no space, so that a listed rule splits into its arguments.
const legacyComment = "-m comment --comment twill"

// A legacyFamily is one family of the iptables that predates nftables. It has no netlink
// interface, so the host's own program does the work.
type legacyFamily struct {
	program string
	// network is the zero Prefix if the family is not enabled.
	network netip.Prefix
}

// legacyFamilies returns those whose filter table is in use. Running the program would create it.
func legacyFamilies(networks []netip.Prefix) []legacyFamily {
	var families []legacyFamily
	for _, name := range []string{"ip", "ip6"} {
		if !slices.Contains(legacyTableNames(name), "filter") {
			continue
		}
		l := legacyFamily{program: name + "tables-legacy"}
		for _, network := range networks {
			if network.Addr().Is4() == (name == "ip") {
				l.network = network
			}
		}
		families = append(families, l)
	}
	return families
}

func legacyTableNames(family string) []string {
	tables, _ := os.ReadFile("/proc/thread-self/net/" + family + "_tables_names") // Absent without the module.
	return strings.Fields(string(tables))
}

func (l legacyFamily) run(args ...string) ([]byte, error) { return l.feed("", "", args...) }

func (l legacyFamily) restore(script string) error {
	_, err := l.feed(script, "-restore", "--noflush")
	return err
}

// feed runs the family's program, or the one whose name has a suffix.
func (l legacyFamily) feed(input, suffix string, args ...string) ([]byte, error) {
	args = append([]string{"--wait", "5"}, args...)
	out, err := kernel.FeedProgram(input, l.program+suffix, args...)
	if errors.Is(err, exec.ErrNotFound) {
		// Before iptables 1.8 there is only the one program.
		plain := strings.TrimSuffix(l.program, "-legacy")
		if version, failure := kernel.RunProgram(plain, "--version"); failure == nil && !strings.Contains(string(version), "nf_tables") {
			return kernel.FeedProgram(input, plain+suffix, args...)
		}
	}
	return out, err
}

func (l legacyFamily) list(chain string) ([]string, error) {
	out, err := l.run("-S", chain)
	return strings.Split(strings.TrimSpace(string(out)), "\n"), err
}

// ListLegacy calls use with the lines of `iptables -S` for each table of legacy iptables. The family is "ip" or
// "ip6". It returns the first failure to read a table.
func ListLegacy(use func(family, table string, lines []string)) (failure error) {
	for _, family := range []string{"ip", "ip6"} {
		for _, name := range legacyTableNames(family) {
			lines, err := legacyTable{legacyFamily{program: family + "tables-legacy"}, name}.list()
			failure = cmp.Or(failure, err)
			use(family, name, lines)
		}
	}
	return failure
}

// OpenLegacyForwarding is OpenForwarding for legacy iptables.
func OpenLegacyForwarding(networks []netip.Prefix, admitMark uint32, open bool) error {
	var errs []error
	for _, l := range legacyFamilies(networks) {
		var want []string
		if open && l.network.IsValid() {
			want = []string{
				fmt.Sprintf("-A FORWARD -s %s %s -j ACCEPT", l.network, legacyComment),
				fmt.Sprintf("-A FORWARD -d %s %s -j ACCEPT", l.network, legacyComment),
				fmt.Sprintf("-A FORWARD -m mark --mark %#x/%#[1]x %s -j ACCEPT", admitMark, legacyComment),
			}
		}
		switch err := l.open(want); {
		case err != nil && len(want) > 0:
			errs = append(errs, fmt.Errorf("legacy iptables is in use: %w; if its FORWARD policy is DROP, run on the host: %s %s",
				err, l.program, strings.Join(want, "; "+l.program+" ")))
		case !errors.Is(err, exec.ErrNotFound):
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

func (l legacyFamily) open(want []string) error {
	rules, err := l.list("FORWARD")
	if err != nil {
		return err
	}
	if !slices.Contains(rules, "-P FORWARD DROP") {
		want = nil
	}
	ours := slices.DeleteFunc(slices.Clone(rules), func(r string) bool { return !strings.HasSuffix(r, " "+legacyComment+" -j ACCEPT") })
	if len(ours) == len(want) && slices.Equal(rules[len(rules)-len(ours):], want) {
		return nil
	}
	// A removal takes the first rule that matches, so adding first leaves no gap.
	commands := slices.Clone(want)
	for _, r := range ours {
		commands = append(commands, "-D"+strings.TrimPrefix(r, "-A"))
	}
	for _, command := range commands {
		if _, err := l.run(strings.Fields(command)...); err != nil {
			return err
		}
	}
	return nil
}
