package nftable

import (
	"bytes"
	"fmt"
	"hash/fnv"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"github.com/google/nftables/xt"
)

// A Rule has a comment that says what it is for, and ends in a hash of its expressions. The kernel does not
// give expressions back as they were written, so rules are compared by comment.
type Rule struct {
	chain   string
	Comment string
	exprs   []expr.Any
}

// NewRule returns a rule for the chain of that name.
func NewRule(chain, purpose string, clauses ...Clause) Rule {
	exprs := Join(clauses...)
	hash := fnv.New32a()
	for _, e := range exprs {
		data, _ := expr.Marshal(byte(nftables.TableFamilyINet), e) // Writing the rule reports any failure.
		hash.Write(data)
	}
	return Rule{chain: chain, Comment: fmt.Sprintf("%s #%08x", purpose, hash.Sum32()), exprs: exprs}
}

// In returns the rule as the library writes it to a chain.
func (r Rule) In(c *nftables.Chain) *nftables.Rule {
	comment := userdata.AppendString(nil, userdata.TypeComment, r.Comment)
	return &nftables.Rule{Table: c.Table, Chain: c, Exprs: r.exprs, UserData: comment}
}

// sealType is a kind of user data that nft passes over. A rule that nft has listed and loaded again has lost its
// seal, and may have lost some of its meaning too, although it has kept its comment.
const sealType userdata.Type = 116

// sealedIn is In for a chain of the writer's own.
func (r Rule) sealedIn(c *nftables.Chain) *nftables.Rule {
	rule := r.In(c)
	rule.UserData = userdata.Append(rule.UserData, sealType, []byte{1})
	return rule
}

// sealedComment returns the comment of a rule that sealedIn has made, and "" for any other.
func sealedComment(r *nftables.Rule) string {
	if !bytes.HasSuffix(r.UserData, userdata.Append(nil, sealType, []byte{1})) {
		return ""
	}
	return CommentOf(r)
}

// CommentOf returns a rule's comment, even if a trip through iptables-save has turned it into a match.
func CommentOf(r *nftables.Rule) string {
	for _, e := range r.Exprs {
		if m, ok := e.(*expr.Match); ok {
			if comment, ok := m.Info.(*xt.Comment); ok {
				return string(*comment)
			}
		}
	}
	comment, _ := userdata.GetString(r.UserData, userdata.TypeComment)
	return comment
}

// DropsByDefault reports whether a chain's policy is to drop.
func DropsByDefault(c *nftables.Chain) bool {
	return c.Policy != nil && *c.Policy == nftables.ChainPolicyDrop
}

func comments(rules []Rule) []string {
	texts := make([]string, len(rules))
	for i, r := range rules {
		texts[i] = r.Comment
	}
	return texts
}
