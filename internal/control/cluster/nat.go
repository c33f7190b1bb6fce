package cluster

import (
	"errors"
	"io/fs"

	"twill/internal/control/store"
	"twill/internal/node/statefile"
)

const natFile = "nat.json"

var natFormat = statefile.Format[store.NAT]{Version: 1}

// SaveNAT notes, beside the machine's credential, that its own server is behind NAT. The zero NAT says that it is not.
func SaveNAT(stateDir string, nat store.NAT) error {
	if nat == (store.NAT{}) {
		return statefile.Remove(credentialPath(stateDir, natFile))
	}
	return natFormat.Save(credentialPath(stateDir, natFile), nat)
}

func loadNAT(stateDir string) (store.NAT, error) {
	nat, err := natFormat.Load(credentialPath(stateDir, natFile))
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return nat, err
}
