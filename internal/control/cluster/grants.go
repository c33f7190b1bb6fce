package cluster

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"twill/internal/control/store"
	"twill/internal/node/statefile"
)

const (
	// DefaultTokenLife is long enough to set up a cluster.
	DefaultTokenLife = 24 * time.Hour
	// grantMemory is how long a token that has ended can still be told why it is refused.
	grantMemory = 30 * 24 * time.Hour
	newToken    = "make another on a server with `twill token create`"
)

var grantFormat = statefile.Format[storedGrant]{Version: 1}

// A Grant is what a token allows.
type Grant struct {
	ID      string    `json:"id"`
	Role    Role      `json:"role"`
	Created time.Time `json:"created"`
	Expires time.Time `json:"expires"`
	Revoked bool      `json:"revoked"`
}

// storedGrant keeps only the secret's hash, so that neither the store nor a backup holds a token.
type storedGrant struct {
	Grant
	Hash []byte `json:"hash"`
}

func hash(secret string) []byte {
	sum := sha256.Sum256([]byte(secret))
	return sum[:]
}

// NewToken stores a grant. The token that it returns still lacks its authority and servers.
func (r Roster) NewToken(ctx context.Context, role Role, life time.Duration) (Token, Grant, error) {
	t := Token{ID: strings.ToLower(rand.Text())[:tokenIDLength], Secret: strings.ToLower(rand.Text())}
	now := time.Now().UTC()
	g := Grant{ID: t.ID, Role: role, Created: now, Expires: now.Add(life)}
	return t, g, r.putGrant(ctx, storedGrant{g, hash(t.Secret)})
}

func (r Roster) putGrant(ctx context.Context, g storedGrant, conditions ...clientv3.Cmp) error {
	value, err := grantFormat.Encode(g)
	if err == nil {
		err = r.Swap(ctx, conditions, clientv3.OpPut(r.Keys.Tokens()+g.ID, string(value)))
	}
	return err
}

// grant returns the zero value for an id that the store does not have.
func (r Roster) grant(ctx context.Context, id string) (storedGrant, error) {
	kvs, _, err := r.List(ctx, store.Key(r.Keys.Tokens()+id))
	if len(kvs) == 0 {
		return storedGrant{}, err
	}
	return grantFormat.Decode(kvs[0].Value)
}

// Grants returns every grant that the store remembers, oldest first.
func (r Roster) Grants(ctx context.Context) ([]Grant, error) {
	kvs, _, err := r.List(ctx, store.Folder(r.Keys.Tokens()))
	grants := []Grant{}
	for _, kv := range kvs {
		if g, err := grantFormat.Decode(kv.Value); err == nil {
			grants = append(grants, g.Grant)
		}
	}
	slices.SortFunc(grants, func(a, b Grant) int { return a.Created.Compare(b.Created) })
	return grants, err
}

// Revoke ends a token. Members that joined with it stay.
func (r Roster) Revoke(ctx context.Context, id string) error {
	return store.UntilUnraced(func() error {
		g, err := r.grant(ctx, id)
		if err != nil {
			return err
		}
		if g.ID == "" {
			return errors.New("there is no such token; `twill token list` shows their ids")
		}
		g.Revoked = true
		// A grant changes in no other way, but it may be deleted.
		return r.putGrant(ctx, g, clientv3.Compare(clientv3.Version(r.Keys.Tokens()+id), ">", 0))
	})
}

// ForgetOldTokens deletes the grants that expired long ago.
func (r Roster) ForgetOldTokens(ctx context.Context) error {
	grants, err := r.Grants(ctx)
	for _, g := range grants {
		if err == nil && time.Since(g.Expires) > grantMemory {
			_, err = r.Txn(ctx, nil, clientv3.OpDelete(r.Keys.Tokens()+g.ID))
		}
	}
	return err
}

// CheckToken refuses a token that does not give a role now. Only one who has its secret learns why.
func (r Roster) CheckToken(ctx context.Context, id, secret string, role Role) error {
	switch g, err := r.grant(ctx, id); {
	case err != nil:
		return err
	case subtle.ConstantTimeCompare(g.Hash, hash(secret)) != 1:
		return errors.New("the cluster has no such token; copy it again, or " + newToken)
	case g.Revoked:
		return errors.New("the token was revoked; " + newToken)
	case time.Now().After(g.Expires):
		return fmt.Errorf("the token expired at %s; %s", g.Expires.Format(time.RFC3339), newToken)
	case g.Role < role:
		return fmt.Errorf("the token is for the role %s, not %s; make one on a server with `twill token create --role %[2]s`", g.Role, role)
	}
	return nil
}
