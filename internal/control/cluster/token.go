package cluster

import (
	"errors"
	"net/netip"
	"regexp"
	"strings"

	"twill/internal/control/pki"
)

// A Token lets its holder join. It has no String method, so that it is never printed by accident.
type Token struct {
	ID, Secret string
	// Authority is what a server must prove to hold before it is told the secret.
	Authority pki.Pin
	Servers   []netip.Addr
}

const (
	tokenPrefix   = "twill1"
	tokenIDLength = 8
)

var tokenPattern = regexp.MustCompile(`^` + tokenPrefix + `-([a-z2-7]{8})-([a-z2-7]{26})-([a-z2-7]{32})@(.+)$`)

// Text returns the token as one word that needs no quoting in a shell.
func (t Token) Text() string {
	servers := make([]string, len(t.Servers))
	for i, addr := range t.Servers {
		servers[i] = addr.String()
	}
	return strings.Join([]string{tokenPrefix, t.ID, t.Secret, string(t.Authority)}, "-") + "@" + strings.Join(servers, ",")
}

// ParseToken reads a token. Its error does not repeat the text.
func ParseToken(text string) (Token, error) {
	malformed := errors.New("that is not a whole token; copy it again, or make one on a server with `twill token create`")
	m := tokenPattern.FindStringSubmatch(strings.TrimSpace(strings.TrimPrefix(text, "\ufeff")))
	if m == nil {
		return Token{}, malformed
	}
	t := Token{ID: m[1], Secret: m[2], Authority: pki.Pin(m[3])}
	for word := range strings.SplitSeq(m[4], ",") {
		addr, err := netip.ParseAddr(word)
		if err != nil || addr.Zone() != "" {
			return Token{}, malformed
		}
		t.Servers = append(t.Servers, addr)
	}
	return t, nil
}
