package ipvs

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"twill/internal/node/statefile"
	"twill/svc"
)

// journalFormat is the journal's first line. Each further line is a sign and a frontend: "+" for one
// that is ours and open to all, "!" after that if it has source ranges, and "-" for one that has gone.
var journalFormat = statefile.Format[journalHead]{Version: 1}

type journalHead struct {
	// Boot ties the journal to one run of the kernel, whose virtual servers end with it.
	Boot string `json:"boot"`
}

// A journal says which virtual servers are ours, since IPVS has no way to mark one. A frontend is
// added before its server is made. Appending keeps the cost of a change small, and needs no fsync:
// what loses the page cache loses the servers too.
type journal struct {
	path string
	ours map[svc.Frontend]bool
	// restricted holds those of them that have source ranges, which only nftables knows.
	restricted map[svc.Frontend]bool
	// lines counts the file's entries. It is -1 if the file must be written anew.
	lines int
	// failure is why the file is behind. A full disk must not keep services from being routed.
	failure error
}

func newJournal(stateDir string) *journal {
	return &journal{path: filepath.Join(stateDir, "ipvs.journal")}
}

func thisBoot() journalHead {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // Without it, all boots are one.
	return journalHead{strings.TrimSpace(string(id))}
}

func (j *journal) load() error {
	if j.failure != nil {
		return nil //nolint:nilerr // The file is behind, so what is in memory stands.
	}
	j.ours, j.restricted = parseEntries("")
	j.lines = -1
	data, err := os.ReadFile(j.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	first, entries, _ := bytes.Cut(data, []byte("\n"))
	head, err := journalFormat.Decode(first)
	if errors.Is(err, statefile.ErrNewer) {
		return fmt.Errorf("read %s: %w", j.path, err)
	}
	if head == thisBoot() {
		j.ours, j.restricted = parseEntries(string(entries))
	}
	return nil
}

// parseEntries skips a line that a crash cut short: its server was never made.
func parseEntries(text string) (ours, restricted map[svc.Frontend]bool) {
	ours, restricted = map[svc.Frontend]bool{}, map[svc.Frontend]bool{}
	for line := range strings.Lines(text) {
		addr, protocol, _ := strings.Cut(strings.TrimSuffix(line[1:], "\n"), "/")
		var f svc.Frontend
		f.Addr, _ = netip.ParseAddrPort(addr)
		switch {
		case !f.Addr.IsValid() || f.Protocol.UnmarshalText([]byte(protocol)) != nil:
		case line[0] == '+':
			ours[f] = true
			delete(restricted, f)
		case line[0] == '!':
			restricted[f] = true
		case line[0] == '-':
			delete(ours, f)
			delete(restricted, f)
		}
	}
	return ours, restricted
}

func (j *journal) add(routes []*svc.Route) {
	var text []byte
	for _, r := range routes {
		f, restricted := r.Frontend, len(r.SourceRanges) > 0
		if j.ours[f] && j.restricted[f] == restricted {
			continue
		}
		j.ours[f] = true
		delete(j.restricted, f)
		if restricted {
			j.restricted[f] = true
		}
		text = j.appendEntry(text, f)
	}
	j.append(text)
}

func (j *journal) appendEntry(text []byte, f svc.Frontend) []byte {
	text = fmt.Appendf(text, "+%s\n", f)
	if j.restricted[f] {
		text = fmt.Appendf(text, "!%s\n", f)
	}
	return text
}

func (j *journal) remove(f svc.Frontend) {
	delete(j.ours, f)
	delete(j.restricted, f)
	j.append(fmt.Appendf(nil, "-%s\n", f))
}

func (j *journal) append(text []byte) {
	const slack = 1024
	if len(text) == 0 {
		return
	}
	if j.lines >= 0 && j.lines <= 2*(len(j.ours)+len(j.restricted))+slack && j.failure == nil {
		if file, err := os.OpenFile(j.path, os.O_WRONLY|os.O_APPEND, 0); err == nil {
			j.lines += bytes.Count(text, []byte("\n"))
			if _, err = file.Write(text); errors.Join(err, file.Close()) == nil {
				return
			}
		}
	}
	j.compact()
}

// compact writes the journal anew, with a line for each frontend.
func (j *journal) compact() {
	text, _ := journalFormat.Encode(thisBoot()) // A string always can be.
	text = append(text, '\n')
	for _, f := range slices.SortedFunc(maps.Keys(j.ours), svc.Frontend.Compare) {
		text = j.appendEntry(text, f)
	}
	j.lines = len(j.ours) + len(j.restricted)
	_, j.failure = statefile.Write(j.path, text, 0o600)
}

func (j *journal) delete() error { return statefile.Remove(j.path) }
